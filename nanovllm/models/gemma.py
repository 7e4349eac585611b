"""What Gemma has in place of a layer's MLP, and the embeddings that its small sizes have for each layer."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from nanovllm.models.decoder import MLP
from nanovllm.ops.types import Experts, Norm, Ops, Residual, Weight


@dataclass(frozen=True)
class RoutedBranch:
    """Experts beside the dense MLP. Each of the two results is normalized before they are added up."""

    experts: Experts
    norm: Norm  # of the experts' input
    router_norm: Norm  # of the router's
    post_norm: Norm
    dense_post_norm: Norm


@dataclass(frozen=True)
class PerLayerBranch:
    """Adds the layer's own embedding of each token, gated by the hidden state."""

    layer: int
    gate: Weight
    projection: Weight
    post_norm: Norm


@dataclass(frozen=True)
class GemmaFeedForward:
    mlp: MLP
    post_norm: Norm
    routed: RoutedBranch | None = None
    per_layer: PerLayerBranch | None = None
    scale: Tensor | None = None  # one number, which multiplies the whole residual stream at the layer's end

    def add(self, ops: Ops, x: Residual, norm: Norm) -> None:
        y = ops.project(ops.norm_linear(x, norm, self.mlp.gate_up, gated=True), self.mlp.down)
        if routed := self.routed:
            y = Residual(ops.normalize(y, routed.dense_post_norm))
            mixed = ops.project_experts(x, routed.router_norm, routed.norm, routed.experts)
            ops.add_normalized(y, mixed, routed.post_norm)
        ops.add_normalized(x, y, self.post_norm, None if self.per_layer else self.scale)
        if own := self.per_layer:  # its matrices are small, so every rank has them whole
            assert x.per_layer is not None
            ops.flush(x)
            gated = ops.gelu_gate(x.per_layer[:, own.layer], ops.linear(x.hidden, own.gate))
            ops.add_normalized(x, Residual(ops.linear(gated, own.projection)), own.post_norm, self.scale)


class HostTable:
    """Embeddings that stay in the host's memory. A GPU reads the few rows that a step needs from there.

    It is no dataclass, so `tensors_in` does not count its tensor among the device's.
    """

    def __init__(self, values: Tensor, device: torch.device) -> None:
        self.values = values
        if device.type == "cuda":  # pinned in place: torch's own pinned memory is rounded up to a power of 2
            runtime = torch.cuda.cudart()
            if int(error := runtime.cudaHostRegister(values.data_ptr(), values.nbytes, 0)):
                raise ValueError(
                    f"cannot pin {values.nbytes:,} bytes of the host's memory for the per-layer embeddings: "
                    f"{runtime.cudaGetErrorString(error)}"
                )
            weakref.finalize(self, lambda: runtime.cudaHostUnregister(values.data_ptr())).atexit = False


@dataclass(frozen=True)
class PerLayerEmbeddings:
    """The sum of a token's row of `table`, and a projection of its ordinary embedding."""

    table: HostTable  # [vocab_size, layers * width]
    table_scale: float
    projection: Weight
    norm: Norm  # of each layer's part of the projection

    def __call__(self, ops: Ops, embedded: Tensor, token_ids: Tensor) -> Tensor:
        width = len(self.norm.weight)
        projected = ops.normalize(Residual(ops.linear(embedded, self.projection).view(-1, width)), self.norm)
        projected.add_(ops.look_up(self.table.values, token_ids).view(-1, width), alpha=self.table_scale)
        return projected.view(len(token_ids), -1, width)
