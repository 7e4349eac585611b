"""What a model is, as plain data: its sizes, and how it differs from Llama."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Rope:
    """The rotary position embedding: a pair of channels is rotated by the angle position * its frequency."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0  # of both cosine and sine
    # If only some channels turn: channel i pairs with i + head_dim / 2, and not with i + len(frequencies).
    pairs_halves: bool = False


@dataclass(frozen=True)
class MoEConfig:
    num_experts: int
    top_k: int
    width: int  # of one expert's MLP
    renormalize: bool = True  # the chosen experts' routing weights are scaled to add up to 1
    shared_width: int = 0  # of the shared expert, an MLP that every token goes through; 0 if there is none
    shared_is_gated: bool = False  # a sigmoid of the token weights the shared expert's output
    sigmoid_scale: float | None = None  # if set, the router is a biased sigmoid: see `Experts`
    is_interleaved: bool = False  # stored as gpt-oss stores them


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the tokens that the convolution sees


@dataclass(frozen=True)
class Quantization:
    """In a real checkpoint the tensors that are present decide which modules are quantized.

    So `targets` and `skipped` matter only for dummy weights, and to say which tensor is missing.
    """

    method: str  # "fp8", "awq", "gptq", "compressed-tensors" or "mxfp4"
    group_sizes: tuple[int, ...] = ()  # those that 4-bit matrices may have; empty if there are none
    has_zeros: bool = True  # if false, a matrix without stored zeros is symmetric
    zeros_less_one: bool = False  # GPTQ's first format stores zero - 1
    has_blocks: bool = False  # FP8 matrices have a scale for each block, and not for each row
    targets: tuple[str, ...] = ("",)  # regular expressions for the start of a module's name
    skipped: tuple[str, ...] = ()

    @property
    def is_4_bit(self) -> bool:
        return bool(self.group_sizes)


@dataclass(frozen=True)
class ModuleNames:
    """What a checkpoint calls those modules of a layer whose names differ between families."""

    mlp_norm: str = "post_attention_layernorm"
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    shared_expert: str = "mlp.shared_expert"


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_width: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    max_positions: int
    tied_embeddings: bool
    dtype: str | None  # of the checkpoint's weights
    quantization: Quantization | None
    limited_by: str = "the model's max_position_embeddings"  # for errors: what sets max_positions
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    window: int | None = None  # a token sees only this many positions, its own included
    frees_blocks: bool = True  # behind a window. If not, its layers keep all tokens, as full layers do
    has_sinks: bool = False
    attention_scale: float | None = None  # of the scores, if it is not 1 / sqrt(head_dim). It needs qk_norm
    normalizes_values: bool = False
    values_are_keys: bool = False  # k_proj computes the values too
    kv_owner: int | None = None  # if several layers read one KV cache: the layer that writes it
    only_queries: bool = False  # this is one of the others
    has_post_norms: bool = False  # what attention and the MLP add to the residual stream is normalized
    has_layer_scales: bool = False  # each layer ends by multiplying the residual stream by a weight
    per_layer_width: int = 0  # of the embedding that each layer has for each token
    activation: str = "silu"  # of the MLPs: see `Weight`
    gated_attention: bool = False  # q_proj also computes a gate for attention's output
    norm_offset: float = 0.0  # added to the stored weights of the norms
    moe: MoEConfig | None = None  # in place of the dense MLP
    deltanet: DeltaNetConfig | None = None  # in place of attention
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    chat_needs_bos: bool = False  # the model expects a BOS that its chat template does not write
    suppressed_ids: frozenset[int] = frozenset()  # generation_config.json bars these tokens from sampling
    rope_axes: tuple[int, ...] = ()  # for M-RoPE: whether each frequency follows time (0), y (1) or x (2)
    labels: tuple[str, ...] = ()  # of a classifier
    has_lm_head: bool = True  # without one it cannot generate, and the embedding stands in for it at start-up
    may_have_head: bool = False  # the family's checkpoints come with a multi-token prediction head
    names: ModuleNames = ModuleNames()
    # The fields in which a layer differs from the above, by the layer's index: {3: {"deltanet": None}}.
    exceptions: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)

    def of_layer(self, index: int) -> "ModelConfig":
        return replace(self, exceptions={}, **self.exceptions.get(index, {}))

    def except_in(self, layers: Iterable[int], **values: Any) -> "ModelConfig":
        """This config, with other values in some layers."""
        changed = {index: {**self.exceptions.get(index, {}), **values} for index in layers}
        return replace(self, exceptions={**self.exceptions, **changed})

    @property
    def layers(self) -> list["ModelConfig"]:
        return [self.of_layer(index) for index in range(self.num_layers)]

    @property
    def is_fp8(self) -> bool:
        return self.quantization is not None and not self.quantization.is_4_bit

    @property
    def is_4_bit(self) -> bool:
        return self.quantization is not None and self.quantization.is_4_bit
