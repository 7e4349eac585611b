"""The kernels that edit logits and report log-probabilities, against PyTorch."""

import pytest
import torch

from tests.ops import kernel_cases as cases
from tests.ops.kernel_cases import DEVICE, HALF, kernels, randn, reference
from tests.ops.logit_cases import EDITS, edits, logprob_tensors

VOCAB = 151_936 if DEVICE == "cuda" else 9001
FILTERS = [(0, 0.5, 0, 0), (0.7, 1, 0, 0), (2, 1, 0, 3), (0.6, 0.9, 0.01, 50), (1, 0, 0, 0), (1, 1, 0, 0)]


def logprobs(ops, x, ids, counts, sampling=None):
    out = logprob_tensors(len(x), max(max(counts) - 1, 20))
    ops.logprobs(x, ids, torch.tensor(counts, device=DEVICE).int(), sampling, out)
    return out


def test_edits():
    x, inputs = randn(len(EDITS), VOCAB, dtype=HALF) * 3, edits(len(EDITS), VOCAB)
    torch.testing.assert_close(
        kernels.edit_logits(x, *inputs), reference.edit_logits(x, *inputs), atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize("counts", [[21, 1, 6, 21, 3, 0], [0, 40, 40, 0, 0, 0]], ids=["few", "many"])
def test_logprobs(counts, processed):
    x, sampling = randn(len(counts), VOCAB, dtype=HALF) * 3, cases.sampling(FILTERS)
    x[0, [5, 6, 8000, VOCAB - 1]] = 20  # a tie, inside a chunk and across chunks
    x[1, :4096] = -torch.inf
    ids = kernels.sample(x, sampling, True)
    ours, expected = (
        logprobs(ops, x, ids, counts, sampling if processed else None) for ops in (kernels, reference)
    )
    for row, count in enumerate(counts):
        if count:
            values = expected.values[row, :count]
            torch.testing.assert_close(ours.values[row, :count], values, atol=2e-5, rtol=1e-5)
            assert ours.ids[row, 0] == expected.ids[row, 0]
            possible = slice(1, int(values.isfinite().sum()))
            top = ours.ids[row, possible]
            assert len(top.unique()) == len(top)
            assert torch.equal(x[row, top], x[row, expected.ids[row, possible]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_that_is_not_finite_has_no_finite_logprob():
    x = randn(3, VOCAB, dtype=HALF)
    x[0, 77], x[1, -1] = torch.nan, torch.inf
    out = logprobs(kernels, x, torch.zeros(3, dtype=torch.int32, device=DEVICE), [3] * 3)
    assert out.values[:, 0].isfinite().tolist() == [False, False, True]


@pytest.mark.parametrize("ops", [kernels, reference], ids=["kernels", "reference"])
def test_a_rows_logprobs_are_the_same_bits_alone_and_after_an_edit_of_others(ops):
    """A step with an edit turns all its rows into fp32, which gives the kernels another layout."""
    x, sampling = randn(4, VOCAB, dtype=HALF) * 2, cases.sampling(FILTERS[:4])
    ids = kernels.sample(x, sampling, True)
    together = logprobs(ops, x.float(), ids, [6] * 4, sampling).values
    for row in 1, 3:
        own = type(sampling)(*(field[row : row + 1].clone() for field in sampling))
        alone = logprobs(ops, x[row : row + 1].clone(), ids[row : row + 1].clone(), [3], own).values
        assert torch.equal(alone[0, :3], together[row, :3])
