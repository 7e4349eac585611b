"""Whether the records of an earlier run belong to this job. An output must never mix two jobs."""

from collections.abc import Iterable

from nanovllm.log import logger
from nanovllm.serving.batch.input_file import Task
from nanovllm.serving.batch.output_file import OutputFile

_OTHER = {
    "defaults": "other defaults (--temperature, --top-p, --max-tokens, --system or --seed)",
    "options": "other options that change the answers (such as --logprobs-mode or --max-model-len)",
    "model": "another model (its weights, config, tokenizer, adapter, quantization or parsers differ)",
    "processor": "another model (its settings for images or embeddings differ)",
}


class ResumeCheck:
    """Each method raises a ValueError at the first difference. With `force`, it logs one and goes on."""

    def __init__(self, output: OutputFile, force: bool) -> None:
        self._output, self._force = output, force
        self._has_warned = False
        self.own: dict[str, str] = {}  # this job's fingerprints, as far as they have been checked

    def lines(self, tasks: Iterable[Task]) -> None:
        unmatched = {each.line for each in self._output.earlier.values() if each.request and not each.failed}
        num_answers = len(unmatched)
        for task in tasks:
            if not (earlier := self._output.record_of(task)):
                continue
            unmatched.discard(earlier.line)
            stored = {"request": earlier.request, "order": earlier.order}
            is_same = all(stored[name] in (None, own) for name, own in task.fingerprints.items())
            # A record without a custom_id is found by the line's text, or says only that the id is repeated.
            if task.custom_id is not None and not is_same:
                note = " (a line without a custom_id goes by its number)" if task.is_numbered else ""
                self._differs(
                    f"line {task.line} of the input is not the request that the record {task.custom_id!r}, "
                    f"on line {earlier.line} of {self._output.path}, was written for{note}",
                    "Restore the line, or delete that record to run it again",
                )
        if unmatched and len(unmatched) == num_answers:
            self._differs(f"no answer in {self._output.path} is for a line of this input", "Check the input")
        elif unmatched:
            logger.warning("%s: the input has no line for %d answers", self._output.path, len(unmatched))
        if unchecked := sum(each.order is None for each in self._output.earlier.values()):
            message = "%s: %d records of an earlier release cannot be fully checked against this job"
            logger.warning(message, self._output.path, unchecked)

    def settings(self, fingerprints: dict[str, str]) -> None:
        self.own |= fingerprints
        for name, own in fingerprints.items():
            if lines := [line for stored, line in self._output.settings[name].items() if stored != own]:
                where = f"line {min(lines)} of {self._output.path}"
                self._differs(
                    f"the record on {where} was written with {_OTHER[name]}", "Run the earlier command"
                )

    def _differs(self, cause: str, remedy: str) -> None:
        if not self._force:
            raise ValueError(
                f"cannot resume: {cause}. {remedy}, or give another output. "
                "--force-resume keeps the records as they are, and runs the lines that have none"
            )
        if not self._has_warned:
            logger.warning("resuming although %s", cause)
            self._has_warned = True
