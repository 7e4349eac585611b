"""Random inputs for the ops that edit logits and report log-probabilities."""

import torch

from nanovllm.ops.edits import Edits, EditTables, LogprobTensors
from tests.ops.kernel_cases import DEVICE, randn

# biases, length, prompt length, repetition, presence, frequency, mask
EDITS = [
    (0, 0, 0, 0, 0, 0, 0), (1024, 0, 9, 1, 0, 0, 2), (3, 2100, 1050, 1.3, 0.5, 0.25, 1),
    (0, 40, 40, 0.5, 1, 1, 0), (0, 1500, 7, 1, -2, 0, 0), (1, 33, 1, 1, 0, -0.1, 2),
]  # fmt: skip


def edits(rows, vocab):
    def ints(*shape, low=0, high):
        return torch.randint(low, high, shape, device=DEVICE).int()

    columns = [torch.tensor(column, device=DEVICE) for column in zip(*(EDITS * rows)[:rows])]
    num_biases, length, prompt_length, mask = (column.int() for column in (*columns[:3], columns[-1]))
    first_bias, row = (num_biases.cumsum(0) - num_biases).int(), torch.randperm(rows, device=DEVICE).int()
    penalties = (column.float() for column in columns[3:-1])
    biased = torch.cat([torch.randperm(vocab, device=DEVICE)[:count] for count in num_biases.tolist()]).int()
    tables = EditTables(
        biases=torch.stack([biased, randn(len(biased)).view(torch.int32)], 1),
        masks=ints(2, -(-vocab // 32), low=-(2**31), high=2**31),
        block_tables=ints(rows, 132, high=200),
        token_ids=vocab - 1 - ints(200, 16, high=700),  # so that tokens repeat
    )
    return Edits(first_bias, num_biases, row, length, prompt_length, *penalties, mask), tables


def logprob_tensors(rows, alternatives):
    values = torch.full((rows, 1 + alternatives), torch.nan, device=DEVICE)
    return LogprobTensors(values, torch.full_like(values, -7, dtype=torch.int32))
