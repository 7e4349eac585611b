"""lm-evaluation-harness, with nanovllm as its model. It takes the arguments of `lm_eval`.

pip install lm-eval
python examples/harness.py --model nanovllm --model_args pretrained=Qwen/Qwen3-0.6B --tasks arc_easy

Any option of LLM may follow in --model_args. The choices of a question share its context in the prefix cache.
"""

import itertools
import math
from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from nanovllm import LLM, SamplingParams

Pair = tuple[list[int], list[int]]  # the ids of a context and of its continuation


@register_model("nanovllm")
class Nanovllm(TemplateLM):
    def __init__(
        self,
        pretrained: str,
        enable_thinking: bool = False,  # with --apply_chat_template. A scored answer must follow at once
        device: str = "cuda:0",
        batch_size: Any = None,  # the engine makes its own batches
        max_batch_size: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        # The harness passes "cuda:0" by default, also where there is no GPU.
        self.llm = LLM(pretrained, device="auto" if device == "cuda:0" else device, **{"seed": 0, **options})
        self.tokenizer, self.max_length = self.llm.tokenizer, self.llm.stats()["max_model_len"]
        self._name, self._enable_thinking = pretrained.replace("/", "__"), enable_thinking

    @property
    def tokenizer_name(self) -> str:
        return f"{self._name}-{self._enable_thinking}"  # the harness caches its prompts under this

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:  # a chat template may have written the BOS already
            add_special_tokens = not (
                self.tokenizer.bos_token and string.startswith(self.tokenizer.bos_token)
            )
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(self, chat_history: list[Any], add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            enable_thinking=self._enable_thinking,
        )

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._score([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Instance], **_: Any) -> list[float]:
        """Each text is cut into windows that fit."""
        windows = []
        for request in requests:
            ids = self.tok_encode(request.args[0], add_special_tokens=False)
            overlapping = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length - 1, 1)
            windows.append(list(map(make_disjoint_window, overlapping)))
        scores = iter(self._score(list(itertools.chain(*windows))))
        return [math.fsum(next(scores)[0] for _ in own) for own in windows]

    def generate_until(self, requests: list[Instance], **_: Any) -> list[str]:
        prompts, params = [], []
        for context, settings in (request.args for request in requests):
            fields = dict(normalize_gen_kwargs(settings))
            del fields["do_sample"]  # the temperature says that too
            stop, max_tokens = [text for text in fields.pop("until") if text], fields.pop("max_gen_toks")
            prompts.append(self.tok_encode(context) or [self.prefix_token_id])
            fields |= {"stop": stop, "max_tokens": max_tokens, "temperature": fields.get("temperature", 0)}
            params.append(SamplingParams(truncate_prompt_tokens=-1, **fields))
        return [output["text"] for output in _checked(self.llm.generate(prompts, params)["outputs"])]

    def _score(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        """A context that is too long loses its start, as with the harness's own models."""
        contexts = [context[max(len(context) + len(rest) - self.max_length, 0) :] for context, rest in pairs]
        scores = self.llm.score(contexts, [rest for _, rest in pairs], use_tqdm=True)
        return [(score["logprob"], score["is_greedy"]) for score in _checked(scores)]


def _checked(results: list[Any]) -> list[Any]:
    """A request that failed must not count as a wrong answer."""
    if errors := [result["error"] for result in results if "error" in result]:
        raise RuntimeError(f"{len(errors)} requests failed: {errors[0]}")
    return results


if __name__ == "__main__":
    cli_evaluate()
