"""What the runner remembers of each running request, by row, so that a plan carries only what is new."""

import numpy as np
import torch

from nanovllm.runtime.transfer import to_device
from nanovllm.step import Limits, StepPlan

_ROW = np.dtype([
    ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4"), ("noise_key", "u8"),
    ("filtered", "?"), ("penalized", "?"), ("presence", "f4"), ("frequency", "f4"), ("repetition", "f4"),
    ("prompt_length", "i4"), ("min_length", "i4"), ("logprobs", "i4"),
], align=True)  # fmt: skip
_LARGE = 1e20  # of a sampling value: past it nothing changes, and fp32 would overflow


class Rows:
    """The runner's block 0 takes padding's writes, so its block numbers are the scheduler's plus one."""

    def __init__(self, limits: Limits, vocab_size: int, device: torch.device) -> None:
        self._vocab_size, self.block_size = vocab_size, limits.block_size
        shape = limits.max_num_seqs, -(-limits.max_model_len // limits.block_size)
        self.values = np.zeros(limits.max_num_seqs, _ROW)
        self.stop_ids: dict[int, frozenset[int]] = {}
        self.last_sample = np.zeros(limits.max_num_seqs, np.int32)  # its place among the last step's samples
        self.block_tables = np.zeros(shape, np.int32)  # the host plans tiles and slots from its own copy
        self.device_block_tables = torch.zeros(shape, dtype=torch.int32, device=device)

    def update(self, plan: StepPlan) -> None:
        for row, params, noise_key, prompt_length, stop_ids in plan.admitted:
            top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
            temperature = min(params.temperature, _LARGE) if params.temperature > 1 / _LARGE else 0
            filtered = temperature > 0 and (top_k > 0 or params.top_p < 1 or params.min_p > 0)
            penalties = (
                min(max(params.presence_penalty, -_LARGE), _LARGE),
                min(max(params.frequency_penalty, -_LARGE), _LARGE),
                min(max(params.repetition_penalty, 1 / _LARGE), _LARGE),
            )
            self.values[row] = (
                temperature, params.top_p, params.min_p, top_k, noise_key,
                filtered, penalties != (0, 0, 1), *penalties,
                prompt_length, min(prompt_length + params.min_tokens, 2**31 - 1) if stop_ids else 0,
                -1 if params.logprobs is None else min(params.logprobs, self._vocab_size),
            )  # fmt: skip
            self.stop_ids[row] = stop_ids
        if plan.new_blocks:
            width = self.block_tables.shape[1]
            places: list[int] = []
            blocks: list[int] = []
            for row, first, new in plan.new_blocks:
                places += range(row * width + first, row * width + first + len(new))
                blocks += new
            changes = np.array([places, blocks], np.int32)
            changes[1] += 1
            self.block_tables.reshape(-1)[changes[0]] = changes[1]
            where, what = to_device(changes, self.device_block_tables.device)
            self.device_block_tables.view(-1)[where] = what


def sampling_arrays(values: np.ndarray, positions: np.ndarray) -> dict[str, np.ndarray]:
    """The fields of a `Sampling`, for rows that are about to sample the token at `positions`."""
    # SplitMix64's output function. A product of uint64 arrays wraps around.
    z = values["noise_key"] + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    noise = (z ^ (z >> np.uint64(31))).view(np.int32)
    filters = {name: values[name] for name in ("temperature", "top_p", "min_p", "top_k")}
    return {**filters, "noise_a": noise[0::2], "noise_b": noise[1::2]}
