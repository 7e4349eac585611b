"""The kernels for 4-bit weights and for FP8 inputs, against fp32 PyTorch on the plain values."""

from functools import partial

import pytest
import torch

from nanovllm.ops import int4
from nanovllm.ops.kernels.matmul import w8a8
from nanovllm.ops.kernels.matmul.int4 import int4_tiles
from nanovllm.ops.types import Residual, Weight
from tests.ops import kernel_cases as cases
from tests.ops.kernel_cases import HALF, assert_near, kernels, randn, reference

gpu = pytest.mark.gpu
REAL_SHAPES = [(6144, 4096), (4096, 12288), (24576, 4096), (960, 2560), (5120, 960)]


def assert_near_but_for_ties(actual, expected, dtype, slack=1):
    """For W8A8. An input that lies between two FP8 codes may be rounded either way, by up to an eighth.

    So only most rows are near. Leaving the inputs unrounded would give each row an error of 0.026.
    """
    error = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.median() < 0.006 * slack + 0.008 * (dtype == torch.bfloat16)
    assert error.max() < 0.06


def check_linear(weight, tokens, dtype, slack=1, assert_near=assert_near):
    height, width = weight.shape
    plain = weight if weight.bias is None else weight._replace(bias=weight.bias.float())
    x, norm = randn(tokens, width, dtype=dtype), cases.norm(width)
    assert_near(kernels.linear(x, weight), reference.linear(x.float(), plain), dtype, slack)

    # The second op must finish whatever addition the first left pending.
    hidden = randn(tokens, height, dtype=dtype)
    found, expected = Residual(hidden.clone()), Residual(hidden.float())
    for _ in range(2):
        kernels.add_linear(found, x, weight, 0.7)
        reference.add_linear(expected, x.float(), plain, 0.7)
    kernels.flush(found)
    assert_near(found.hidden, expected.hidden, dtype, slack)

    found = kernels.norm_linear(Residual(x), norm, weight, gated=True)
    assert_near(found, cases.linear(reference, x.float(), plain, norm, gated=True), dtype, 2 * slack)


def check_experts(experts, tokens, dtype, slack, assert_near=assert_near):
    x = randn(tokens, experts.router.shape[1], dtype=dtype)
    # Whole numbers, so that both sides choose the same experts.
    x[:, : len(experts.router.data)] = randn(tokens, len(experts.router.data)).argsort(1) / 8
    experts = experts._replace(router=Weight(torch.eye(*experts.router.shape, dtype=dtype, device=x.device)))
    found, expected = Residual(torch.zeros_like(x)), Residual(torch.zeros_like(x).float())
    kernels.add_experts(found, x, experts, 0.7)
    kernels.flush(found)
    gate_up, down = (w if w.bias is None else w._replace(bias=w.bias.float()) for w in experts[1:3])
    reference.add_experts(expected, x.float(), experts._replace(gate_up=gate_up, down=down), 0.7)
    assert_near(found.hidden, expected.hidden, dtype, slack)


@pytest.mark.parametrize(("width", "group"), [(256, 32), (256, 128), (192, 64), (96, 32)])
def test_the_layout_holds_every_code_zero_and_scale(width, group):
    codes, zeros = (torch.randint(16, (6, n), dtype=torch.uint8) for n in (width, width // group))
    scales = torch.randn(zeros.shape).half()
    expected = (codes.view(6, -1, group).float() - zeros[..., None]) * scales[..., None]
    assert torch.equal(int4.pack(codes, zeros, scales).values(torch.float32), expected.flatten(1))


@pytest.mark.parametrize(
    ("tokens", "height", "width", "group", "dtype", "bias"),
    [
        (1, 44, 96, 32, HALF, True), (1, 16, 4224, 128, torch.float32, False), (1, 24, 320, 64, HALF, False),
        (3, 44, 96, 32, HALF, True), (11, 72, 1024, 128, HALF, False), (9, 40, 192, 64, torch.float32, False),
        (1, 72, 640, 128, HALF, True), (40, 72, 1024, 64, HALF, False), (20, 40, 768, 32, HALF, False),
        (130, 136, 160, 32, HALF, True),
        (int4_tiles.MOST_TOKENS + 1, 44, 96, 32, HALF, True),
    ],
)  # fmt: skip
def test_int4_matmuls(tokens, height, width, group, dtype, bias):
    if tokens > int4_tiles.MOST_TOKENS and cases.DEVICE == "cpu":  # the interpreter is slow over many tokens
        weight, x = cases.int4_weight(height, width, dtype, group), randn(tokens, width, dtype=dtype)
        assert_near(kernels.linear(x, weight), reference.linear(x.float(), weight), dtype)
    else:
        check_linear(cases.int4_weight(height, width, dtype, group, bias), tokens, dtype)


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("make", [cases.int4_weight, cases.weight, partial(cases.weight, fp8=True)])
def test_a_huge_channel_with_a_large_norm_weight_does_not_overflow_fp16(make, tokens):
    """Their product is beyond fp16, but not once it is divided by the norm."""
    x, norm, weight = randn(tokens, 128, dtype=torch.float16), cases.norm(128), make(16, 128, torch.float16)
    x[:, 5], norm.weight[5] = 20_000, -30
    expected = cases.linear(reference, x.float(), weight, norm)
    assert_near(cases.linear(kernels, x, weight, norm), expected, torch.float16)


@pytest.mark.parametrize(("tokens", "dtype"), [(1, HALF), (1, torch.float32), (5, HALF), (40, HALF)])
def test_int4_experts(tokens, dtype):
    check_experts(cases.experts_of(cases.int4_weight, 3, 2, 64, 32, dtype), tokens, dtype, slack=2)


@pytest.mark.parametrize(
    ("tokens", "height", "width", "by_row", "bias"),
    [(17, 44, 200, True, True), (20, 128, 512, False, False), (70, 72, 1024, True, False)],
)
def test_w8a8_matmuls(tokens, height, width, by_row, bias):
    check_linear(
        cases.w8a8_weight(height, width, HALF, by_row, bias), tokens, HALF, 1, assert_near_but_for_ties
    )


def test_torch_is_asked_only_for_a_bf16_result_of_an_fp8_matmul(monkeypatch):
    """On SM89 it may return bf16 bits as fp16."""
    asked = []

    def scaled_mm(a, b, a_scales, b_scales, bias, out_dtype, use_fast_accum):
        asked.append(out_dtype)
        return (a.float() @ b.float() * a_scales * b_scales + bias).to(out_dtype)

    monkeypatch.setattr(w8a8, "capability", lambda device: 89)
    monkeypatch.setattr(w8a8, "MANY_TOKENS", 16)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    weight = cases.w8a8_weight(32, 128, torch.bfloat16, bias=True)
    check_linear(weight, 17, torch.bfloat16, 1, assert_near_but_for_ties)
    assert asked == [torch.bfloat16] * 4
    assert w8a8.choose_tile(randn(17, 128, dtype=torch.float16), weight, may_split=False)


def test_w8a8_experts():
    check_experts(
        cases.experts_of(cases.w8a8_weight, 2, 2, 160, 48, HALF), 18, HALF, 2, assert_near_but_for_ties
    )


@gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("height", "width"), REAL_SHAPES)
def test_real_shapes(height, width, dtype):
    weight = cases.int4_weight(height, width, dtype, {960: 64, 2560: 32}.get(width, 128))
    for tokens in 1, 4, 12, 24, 64, 100, 200, 1100:
        check_linear(weight, tokens, dtype)
    for by_row in True, False:
        weight = cases.w8a8_weight(height, width, dtype, by_row)
        for tokens in 16, 64, 200, 1100:
            check_linear(weight, tokens, dtype, 1, assert_near_but_for_ties)


@gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_real_experts(dtype):
    experts = cases.experts_of(cases.int4_weight, 32, 8, 2048, 768, dtype, group=128)
    for tokens in 1, 16, 200, 1100:
        check_experts(experts, tokens, dtype, slack=2)
    experts = cases.experts_of(cases.w8a8_weight, 32, 8, 2048, 768, dtype)
    for tokens in 1, 200, 1100:
        check_experts(experts, tokens, dtype, 2, assert_near_but_for_ties)
