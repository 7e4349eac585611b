"""Compiles the kernels for a GPU that is not there: `python -m tests.ops.compile_kernels 86`.

The real launchers run on CPU tensors, so what is compiled has the tiles that they choose for that card.
Prints one JSON line for each variant, with what decides its speed.

A variant takes about a second. So every card gets each kernel, but further variants only where it differs.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from nanovllm.ops.drafts import DraftTable, DraftWork
from nanovllm.ops.int4 import INT4
from nanovllm.ops.kernels import drafting
from nanovllm.ops.kernels.invariant import InvariantOps
from nanovllm.ops.kernels.launch import only_compile
from nanovllm.ops.kernels.matmul.dispatch import expert_tile, one_token_tile
from nanovllm.ops.kernels.matmul.operands import Tile
from nanovllm.ops.mxfp4 import Mxfp4Format
from nanovllm.ops.quantize import compact_scales
from nanovllm.ops.tiled import Tiles
from nanovllm.ops.types import Batch, Experts, Residual, SamplingTensors, Weight
from tests.ops import deltanet_cases, logit_cases
from tests.ops import kernel_cases as cases
from tests.ops.kernel_cases import kernels

BF16 = torch.bfloat16
DECODE_AND_PREFILL = [(0, 5, 1), (1, 0, 9)]
MODULES = [module for name, module in list(sys.modules.items()) if name.startswith("nanovllm.ops.kernels")]


def pretend(sm):
    class Driver:
        get_current_device = staticmethod(lambda: 0)
        get_current_stream = staticmethod(lambda device: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", sm, 32))

    triton.runtime.driver.set_active(Driver())
    for module in MODULES:
        if hasattr(module, "capability"):
            module.capability = lambda device: sm


def compiled():
    functions = {
        each for module in MODULES for each in vars(module).values() if isinstance(each, JITFunction)
    }
    return [kernel for function in functions for kernel in function.device_caches[0][0].values()]


def attention(dtype, kv_dtype, heads=16, kv_heads=8, dim=128, only_decodes=False):
    """Decode tiles, and otherwise prefill tiles and shared tiles too."""
    chunks = [(500, 1)] * 21 if only_decodes else [(500, 1)] * 12 + [(0, 9)]
    tables = cases.block_tables(chunks, 16, [] if only_decodes else [(range(12), 480)])
    cache = cases.empty_cache(2, kv_heads, 16, dim, kv_dtype, kv_dtype)
    batch = cases.batch(chunks, tables, cache, heads)
    qkv = cases.randn(21, (heads + 2 * kv_heads) * dim, dtype=dtype)
    q = kernels.rope_and_store(qkv, cases.rotary(kv_heads, dim, balance=kv_dtype != dtype), cache, batch)
    kernels.attention(q, cache, batch)


def add_both_ways(op, x, weights):
    """A pending addition is finished by the next norm, or by a flush."""
    residual = Residual(x)
    op(residual, x, weights, 1.0)
    kernels.normalize(residual, cases.norm(x.shape[1]))
    op(residual, x, weights, 1.0)
    kernels.flush(residual)


def matmuls(dtype, fp8, token_counts):
    tall, short, norm = (
        cases.weight(8320, 1024, dtype, fp8),
        cases.weight(1024, 1024, dtype, fp8),
        cases.norm(1024),
    )
    tall = compact_scales(tall)
    for tokens in token_counts:
        x = cases.randn(tokens, 1024, dtype=dtype)
        cases.linear(kernels, x, tall, norm, gated=True)
        kernels.linear(x, short)
        add_both_ways(kernels.add_linear, x, short)


def real_mlp():
    """Some tiles are chosen only for large matrices."""
    gate_up, down = (Weight(torch.empty(shape, dtype=BF16)) for shape in ((19_456, 2560), (2560, 9728)))
    for tokens in 8, 64:
        x = cases.randn(tokens, 2560, dtype=BF16)
        kernels.add_linear(Residual(x), kernels.linear(x, gate_up, gated=True), down, 1.0)


def tma():
    """Only SM90 chooses this kernel. For cards with no copy engine, its copies become plain loads."""
    x, weight = cases.randn(8, 2560, dtype=BF16), Weight(torch.empty(2560, 2560, dtype=BF16))
    cases.run_tile(x, x, weight, Tile(16, 32, 256, 2, 3, "tma", prefetches=True))


def experts(fp8, token_counts):
    weights = cases.experts(16, 2, 1024, 128, BF16, fp8)
    for tokens in token_counts:
        x = cases.randn(tokens, 1024, dtype=BF16)
        add_both_ways(kernels.add_experts, x, weights)


def quantized(make, token_counts, **options):
    weight, norm = make(1024, 1024, BF16, **options), cases.norm(1024)
    for tokens in token_counts:
        x = cases.randn(tokens, 1024, dtype=BF16)
        cases.linear(kernels, x, weight, norm, gated=True)
        kernels.add_linear(Residual(x), x, weight, 1.0)
    kernels.add_experts(Residual(x), x, cases.experts_of(make, 4, 2, 1024, 128, BF16, **options), 1.0)


def real_int4(only_one_token):
    """Qwen3-8B-AWQ's matrices, at a token count for each of the tiles that decoding spends its time in."""
    qkv, gate_up, down = (
        Weight(torch.empty(height, width // 4, dtype=torch.int16), INT4, torch.empty(height, width // 128))
        for height, width in ((6144, 4096), (24_576, 4096), (4096, 12_288))
    )
    for tokens in [1] if only_one_token else [1, 16, 32]:
        x = Residual(cases.randn(tokens, 4096, dtype=torch.float16))
        kernels.norm_linear(x, cases.norm(4096), qkv)
        kernels.add_linear(x, kernels.norm_linear(x, cases.norm(4096), gate_up, gated=True), down, 1.0)
    for tokens in [600] if only_one_token else [8, 200, 600]:
        kernels.linear(cases.randn(tokens, 4096, dtype=BF16), qkv)


def real_mxfp4():
    """gpt-oss-20b's gate and up, for one token, a large batch and a prompt."""
    data, scales = torch.empty(32, 5760, 736, dtype=torch.int16), torch.empty(32, 5760, 23, dtype=torch.int32)
    weight = Weight(data, Mxfp4Format(2880), scales, torch.empty(32, 5760, dtype=BF16), "clamped")
    x, lists = cases.randn(1024, 2880, dtype=BF16), torch.empty(32, 1024, dtype=torch.int32)
    cases.run_tile(x[:4], x[:1], weight, one_token_tile(x, weight, 4 * 5760), gated=True, chosen=lists[0])
    for tokens in 256, 2048:
        tile = expert_tile(x.new_empty(tokens, 0), Experts(weight, weight, weight, 4, True), weight)
        cases.run_tile(x, x, weight, tile, gated=True, counts=lists[0, :32], members=lists)


def windowed(heads, kv_heads, dim, window):
    """A prefill and a decode, in pages and with sinks."""
    chunks, options = [(500, 1), (0, 20)], {"window": window} if window else {}
    cache = cases.in_pages(cases.empty_cache(2, kv_heads, 16, dim, BF16, BF16))
    batch = cases.batch(chunks, cases.block_tables(chunks, 16), cache, heads, padding=0, **options)
    kernels.attention(cases.randn(21, heads, dim, dtype=BF16), cache, batch, window, cases.randn(heads))


def gemma():
    x, norm = cases.randn(2, 1024, dtype=BF16), cases.norm(1024)
    kernels.add_normalized(stream := Residual(x), Residual(x), norm, norm.weight)
    kernels.flush(stream)
    kernels.soft_cap(kernels.gelu_gate(x, kernels.look_up(x, torch.zeros(2, dtype=torch.int32))), 30.0)


def hybrid(dtype, chunks, drafts=0):
    rule = deltanet_cases.rule(16, 32, 128, dtype)
    qkvz, ba = deltanet_cases.inputs(10, rule, dtype)
    states = deltanet_cases.empty_states(2, rule, dtype, drafts)
    out = kernels.gated_delta_rule(qkvz, ba, rule, states, deltanet_cases.batch(chunks))
    kernels.sigmoid_gate(out, out)


def invariant():
    ops, weight = InvariantOps(), cases.weight(8320, 1024, BF16, False)
    for tokens in 200, 600:
        ops.linear(cases.randn(tokens, 1024, dtype=BF16), weight, gated=True)


def sampler():
    x, sampling = cases.randn(1, 151_936, dtype=BF16), cases.sampling([(1, 1, 0, 0)])
    ids = kernels.sample(x, sampling, filtered=True)
    kernels.edit_logits(x, *logit_cases.edits(*x.shape))
    kernels.logprobs(x, ids, ids, sampling, logit_cases.logprob_tensors(1, 20))


def hot_kernels(sm):
    """Those in which a large model's decoding spends its time.

    In prefill and with 4 bits, SM80 and SM89 have SM86's tiles and instructions, so one variant is enough.
    """
    is_like_sm86 = sm in (80, 89)
    attention(BF16, BF16, only_decodes=is_like_sm86)
    matmuls(BF16, False, [1, 8])
    matmuls(BF16, True, [1, 8])
    real_mlp()
    real_int4(only_one_token=is_like_sm86)
    if sm in (86, 90):
        real_mxfp4()


def drafts():
    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    table, few = DraftTable(ints(3, 4), ints(3), ints(4, 8), ints(2, 16)), ints(8)
    batch = Batch(few, few, ints(8, 4), ints(2, 9), None, drafts=DraftWork(ints(8, 4)))
    drafting.place(table, few, batch, SamplingTensors(*[few] * 6), 1)
    drafting.trim_tiles(Tiles(None, None, ints(8, 5), None, ints(8, 2), None), few, 128, 16)
    drafting.accept(table, few, few)
    drafting.look_up_ngrams(table, few, batch.block_tables, 1, 8)


def other_kernels():
    """One variant of each that is not hot. e4m3 has instructions of its own only from SM89 on."""
    attention(BF16, torch.float8_e4m3fn, only_decodes=True)  # the 8-bit formats have the same tiles
    x = cases.randn(600, 1024, dtype=BF16)
    kernels.linear(x, cases.weight(128, 1024, BF16, fp8=True))
    kernels.linear(x[:200], cases.w8a8_weight(128, 1024, BF16, by_row=False))
    tma()
    experts(False, [8])
    hybrid(BF16, DECODE_AND_PREFILL)
    gemma()
    sampler()
    drafts()


def tile_variants():
    """SM90 has tiles of its own. Other cards get those of SM86, which has the least shared memory."""
    attention(BF16, torch.int8)
    for kv_dtype in BF16, torch.int8:
        attention(BF16, kv_dtype, 16, 2, 256)
    windowed(16, 2, 512, None)
    windowed(64, 8, 64, 128)
    matmuls(BF16, False, [64, 128])
    matmuls(BF16, True, [64, 128])
    experts(False, [1, 256, 1024])
    experts(True, [1, 8])
    for tokens in 1, 40:
        quantized(cases.int4_weight, [tokens], group=32)
    invariant()


def portable_variants():
    """Those that have the same tiles on every card, and no instruction that only some cards have."""
    attention(BF16, torch.float8_e5m2, only_decodes=True)
    attention(torch.float32, torch.float32)
    matmuls(torch.float32, True, [8])
    hybrid(torch.float32, DECODE_AND_PREFILL)
    hybrid(BF16, DECODE_AND_PREFILL, drafts=3)


def costs(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    # LLVM puts a remark at the start of each block of PTX that is in a loop.
    blocks = re.split(r"\n(?=\$L__BB|// %bb)", kernel.asm["ptx"])
    loops = "".join(block for block in blocks if re.search("Loop Header|in Loop", block))
    return {
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "stores_in_loops": len(re.findall(r"st\.shared|stmatrix", loops)),
        "is_pipelined": "cp.async" in loops or not loops,
    }


if __name__ == "__main__":
    pretend(sm := int(sys.argv[1]))
    only_compile(lambda: hot_kernels(sm))
    hot = {kernel.hash for kernel in compiled()}
    only_compile(other_kernels)
    if sm in (89, 90):  # older cards are refused W8A8, and SM120 has SM89's tiles
        only_compile(lambda: quantized(cases.w8a8_weight, [64], by_row=False))
    if sm in (86, 90):
        only_compile(tile_variants)
    if sm == 86:
        only_compile(portable_variants)
    for kernel in compiled():
        facts = {"name": kernel.name, "shared": kernel.metadata.shared}
        print(json.dumps(facts | (costs(kernel) if kernel.hash in hot else {})))
