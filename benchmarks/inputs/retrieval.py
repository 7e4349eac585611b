"""Retrieval batches, as ids or as text, and the ways to give one to an engine."""

import contextlib
import io
import time
from dataclasses import dataclass
from random import Random
from typing import Any

from benchmarks.inputs.files import InputFile, field, text_field
from benchmarks.inputs.word_tokenizer import as_text
from benchmarks.timing import Planner, as_given, as_planned, our_plan, restored
from benchmarks.workloads import SIZES, WORKLOADS, Retrieval, Workload
from nanovllm.options import checks
from nanovllm.retrieval.prompts import DEFAULT_TEMPLATE, OrderMemory, PromptBuilder
from nanovllm.text.tokenizer import Tokenizer

# As `rag`'s arguments: requests, topics, documents of a topic, of a request, their length, tokens out.
LONG_CONTEXT = (64, 4, 17, 16, (700, 900), 64), (6, 2, 6, 5, (24, 40), 4)


def long_context(size: str) -> Workload:
    """A request retrieves all of its topic's documents but one, in any order."""
    generator = WORKLOADS["rag"][1]
    return generator(Random(700), *LONG_CONTEXT[SIZES.index(size)])


def submit_ids(planner: Planner | None, llm: Any, workload: Workload, params: list[Any]) -> Any:
    return as_planned(llm, workload, params, planner) if planner else as_given(llm, workload, params)


@dataclass(frozen=True)
class Texts:
    """The arguments of generate_with_context."""

    questions: list[str]
    documents: list[list[str]]
    system: str | None = None

    @classmethod
    def of(cls, parts: Retrieval) -> "Texts":
        """For the word tokenizer."""
        texts = [as_text(ids) for ids in parts.documents]
        documents = [[texts[index] for index in indices] for indices in parts.retrieved]
        return cls([as_text(ids) for ids in parts.questions], documents, as_text(parts.system))

    @classmethod
    def read(cls, file: InputFile) -> "Texts":
        questions, documents = zip(*file.records(_question).values())
        return cls(list(questions), list(documents))

    def workload(self, tokenizer: Tokenizer, max_tokens: int) -> Workload:
        """The prompts with their documents as retrieved. Any other order has as many tokens."""
        builder = PromptBuilder(tokenizer, self.system, DEFAULT_TEMPLATE, False, None)
        prompts, _ = builder.build(self.questions, self.documents, None, False, OrderMemory(1, bool))
        return Workload([prompt.token_ids() for prompt in prompts], [max_tokens] * len(prompts))

    def submit(self, planner: Planner | None, llm: Any, workload: Workload, params: list[Any]) -> Any:
        options = {"use_tqdm": False, "system": self.system, "reorder": planner is our_plan}
        if planner is None or planner is our_plan:
            return llm.generate_with_context(self.questions, self.documents, params, **options)
        start = time.perf_counter()
        numbers: dict[str, int] = {}
        retrieved = [[numbers.setdefault(text, len(numbers)) for text in each] for each in self.documents]
        texts = list(numbers)
        planned, order = planner(retrieved, [len(text) for text in texts])
        planning = time.perf_counter() - start
        result = llm.generate_with_context(
            [self.questions[i] for i in order],
            [[texts[number] for number in planned[i]] for i in order],
            [params[i] for i in order],
            **options,
        )
        return restored(result, order, planning)


def _question(record: dict[str, Any]) -> tuple[str, list[str]]:
    documents = field(record, "documents", "contexts")
    if not isinstance(documents, list):
        raise checks.refuse("'documents'", "a list of texts", documents)
    texts = [text_field(each if isinstance(each, dict) else {"text": each}, "text") for each in documents]
    return text_field(record, "question", "query"), texts


def package_planner() -> Planner:
    """The contextpilot package's order, which takes no lengths. Raises ImportError if it is not there."""
    from contextpilot import ContextPilot

    def plan(retrieved: list[list[int]], lengths: list[int]) -> tuple[list[list[int]], list[int]]:
        with contextlib.redirect_stdout(io.StringIO()):  # it reports its progress
            reordered, order = ContextPilot(use_gpu=False).reorder([list(ids) for ids in retrieved])
        documents = [ids for _, ids in sorted(zip(order, reordered))]
        if list(map(sorted, documents)) != list(map(sorted, retrieved)):
            raise ValueError("contextpilot changed which documents a request has: leave it out with --modes")
        return documents, list(order)

    return plan
