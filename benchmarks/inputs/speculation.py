"""Prompts for bench_speculation.py. The three built-in kinds differ in how much of the answer they hold."""

from pathlib import Path
from typing import Any

from benchmarks.inputs.files import InputFile, text_field
from nanovllm.text.tokenizer import Tokenizer

KINDS = "editing", "retrieval", "writing"

_CODE = '''def summarize(rows, column):
    """Return the count, the mean and the range of one column."""
    vals = []
    for row in rows:
        if column in row and row[column] is not None:
            vals.append(float(row[column]))
    if not vals:
        raise ValueError(f"no row has a value for {column}")
    mean = sum(vals) / len(vals)
    return {"count": len(vals), "mean": mean, "low": min(vals), "high": max(vals)}'''


def built_in(kind: str) -> list[str]:
    paragraphs = InputFile.read(Path(__file__).with_name("passage.txt")).text.split("\n\n")
    if kind == "editing":
        misspelled = (
            paragraphs[3].replace("river", "rivr").replace("bridge", "brige").replace("water", "watr")
        )
        return [
            f"Correct the spelling mistakes in this text, and change nothing else.\n\n{misspelled}",
            f"Copy this text, replacing the word 'ferry' with 'raft'.\n\n{paragraphs[1]}",
            f"Rename the variable vals to numbers in this function.\n\n```python\n{_CODE}\n```",
            f"Fix the capital letters in this text, and change nothing else.\n\n{paragraphs[7].lower()}",
        ]
    if kind == "retrieval":
        questions = {
            0: "How did people cross the river before there was a bridge, and what went wrong in spring?",
            2: "What did the engineer do in her first year?",
            7: "How did the builders make the foundations of the piers?",
            9: "How did the bridge change the town?",
        }
        return [
            "\n\n".join([*paragraphs[first : first + 2], f"Answer in detail from the text above. {question}"])
            for first, question in questions.items()
        ]
    return [
        "Write a short story about a lighthouse keeper who finds a message in a bottle.",
        "Explain to a child why the sky is blue.",
        "Write an essay on whether cities should ban cars from their centres.",
        "Describe a meal that you would cook for a friend who is feeling ill, and how to make it.",
    ]


def encode(tokenizer: Tokenizer, prompt: str | list[Any]) -> list[int]:
    """Text becomes a user's message, if the model has a chat template."""
    if isinstance(prompt, str):
        if not tokenizer.transformers.chat_template:
            return list(tokenizer.encode(prompt))
        prompt = [{"role": "user", "content": prompt}]
    return list(tokenizer.encode_chat(prompt, {"enable_thinking": False}))


def read_prompts(file: InputFile, tokenizer: Tokenizer) -> list[list[int]]:
    records = file.records(
        lambda record: encode(tokenizer, record.get("messages") or text_field(record, "prompt"))
    )
    return list(records.values())
