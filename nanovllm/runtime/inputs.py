"""What the runner remembers of each running request, by row, and the arrays that it makes of a plan."""

from typing import NamedTuple

import numpy as np
import torch

from nanovllm.ops.interface import SamplingTensors
from nanovllm.runtime.tiles import Tiler
from nanovllm.runtime.transfer import Arrays, host_buffer
from nanovllm.step import Admission, Limits, NewBlocks, StepPlan

HEAD_INPUTS = "sample_from", *SamplingTensors._fields  # an entry for each sample
TOKEN_INPUTS = "token_ids", "in_flight", "positions", "slots"  # an entry for each token

_ROW = np.dtype([
    ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4"), ("noise_key", "i8"),
    ("filtered", "?"), ("penalized", "?"), ("presence", "f4"), ("frequency", "f4"), ("repetition", "f4"),
    ("prompt_length", "i4"), ("min_length", "i4"), ("logprobs", "i4"), ("plain_from", "i4"),
], align=True)  # fmt: skip
_LARGE = 1e20  # of a sampling value: past it nothing changes, and fp32 would overflow
_NEVER = 2**31 - 1
_NOISE_STRIDE = np.int64(0x9E3779B97F4A7C15 - 2**64)  # odd, and far from every simple fraction of 2**64


class SampleRows(NamedTuple):
    """The requests that sample in a step."""

    rows: np.ndarray
    lengths: np.ndarray  # their tokens so far
    values: np.ndarray  # their entries of Rows.values

    @property
    def filtered(self) -> bool:
        return bool(np.count_nonzero(self.values["filtered"]))

    @property
    def need_extras(self) -> bool:
        """Whether any has penalties, asks for log-probabilities, or is short of its min_tokens."""
        return bool(np.count_nonzero(self.lengths < self.values["plain_from"]))


class Rows:
    """The runner's block 0 takes padding's writes, so its block numbers are the scheduler's plus one."""

    def __init__(self, limits: Limits, vocab_size: int, tiler: Tiler, device: torch.device) -> None:
        self._vocab_size, self._tiler, self.block_size = vocab_size, tiler, limits.block_size
        shape = limits.max_num_seqs, -(-limits.max_model_len // limits.block_size)
        self.values = np.zeros(limits.max_num_seqs, _ROW)
        self.stop_ids: dict[int, frozenset[int]] = {}
        self._last_sample = np.zeros(limits.max_num_seqs, np.int32)  # its place among the last step's samples
        self._block_tables = np.zeros(shape, np.int32)  # the host plans tiles and slots from its own copy
        self.device_block_tables = torch.zeros(shape, dtype=torch.int32, device=device)

    def prepare(self, plan: StepPlan) -> tuple[Arrays, SampleRows]:
        """Take in what is new, and lay out the step's inputs: HEAD_INPUTS, TOKEN_INPUTS and the tiles."""
        for admission in plan.admitted:
            self._admit(admission)
        if plan.new_blocks:
            self._extend_tables(plan.new_blocks)
        rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int64)
        ends, lasts = starts + counts, counts.cumsum() - 1
        token_rows, positions = rows, starts
        if len(plan.token_ids) > len(rows):
            token_rows = rows.repeat(counts)
            positions = np.arange(len(plan.token_ids)) + (ends - 1 - lasts).repeat(counts)
        block, place = np.divmod(positions, self.block_size)

        sampled = slice(None) if len(plan.sampled) == len(rows) else np.array(plan.sampled, np.intp)
        samples = SampleRows(rows[sampled], ends[sampled], self.values.take(rows[sampled]))
        noise = (samples.values["noise_key"] + samples.lengths * _NOISE_STRIDE).view(np.int32)  # wraps around
        arrays = {
            "sample_from": lasts[sampled],
            **{name: samples.values[name] for name in ("temperature", "top_p", "min_p", "top_k")},
            "noise_a": noise[0::2],
            "noise_b": noise[1::2],
            "token_ids": np.frombuffer(plan.token_ids, np.int32),
            "in_flight": self._last_sample[token_rows],
            "positions": positions,
            "slots": self._block_tables[token_rows, block] * self.block_size + place,
            **self._tiler.tiles(rows, counts, ends, lasts, self._block_tables),
        }
        self._last_sample[samples.rows] = np.arange(len(plan.sampled))
        return arrays, samples

    def _admit(self, admission: Admission) -> None:
        row, params, noise_key, prompt_length, stop_ids = admission
        top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
        temperature = min(params.temperature, _LARGE) if params.temperature > 1 / _LARGE else 0
        filtered = temperature > 0 and (top_k > 0 or params.top_p < 1 or params.min_p > 0)
        penalties = (
            min(max(params.presence_penalty, -_LARGE), _LARGE),
            min(max(params.frequency_penalty, -_LARGE), _LARGE),
            min(max(params.repetition_penalty, 1 / _LARGE), _LARGE),
        )
        penalized = penalties != (0, 0, 1)
        min_length = min(prompt_length + params.min_tokens, _NEVER) if stop_ids else 0
        logprobs = -1 if params.logprobs is None else min(params.logprobs, self._vocab_size)
        self.values[row] = (
            temperature, params.top_p, params.min_p, top_k, noise_key - 2**63, filtered, penalized,
            *penalties, prompt_length, min_length, logprobs,
            _NEVER if penalized or logprobs >= 0 else min_length,
        )  # fmt: skip
        self.stop_ids[row] = stop_ids

    def _extend_tables(self, new_blocks: list[NewBlocks]) -> None:
        width, device = self._block_tables.shape[1], self.device_block_tables.device
        places: list[int] = []
        blocks: list[int] = []
        for row, first, new in new_blocks:
            places += range(row * width + first, row * width + first + len(new))
            blocks += new
        host = host_buffer(2 * len(places), device, torch.int64)
        changes = host.numpy().reshape(2, -1)
        changes[:] = places, blocks
        changes[1] += 1
        self._block_tables.put(*changes)
        where, what = host.to(device, non_blocking=True).chunk(2)
        self.device_block_tables.view(-1).scatter_(0, where, what.int())
