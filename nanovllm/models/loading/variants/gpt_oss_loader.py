"""gpt-oss's experts. They have biases, and their gate and up channels alternate: gate 0, up 0, gate 1, ..."""

import torch
from torch import Tensor

from nanovllm.models.config import MoEConfig
from nanovllm.models.loading.loader import Loader
from nanovllm.models.loading.tensors import ALL, Part, Shape
from nanovllm.ops import mxfp4
from nanovllm.ops.types import Experts, Weight


class GptOssLoader(Loader):
    def _experts(self, layer: str, moe: MoEConfig) -> Experts:
        table, count, hidden = self.table, moe.num_experts, self.config.hidden_size
        name, share = f"{layer}.mlp.experts", self.ranks.share(moe.width)
        pairs = slice(2 * share.start, 2 * share.stop)
        if self.config.quantization and f"{name}.gate_up_proj" not in table.tensors:
            interleaved = self._packed(f"{name}.gate_up_proj", (count, 2 * moe.width, hidden), pairs, ALL)
            gate_up = mxfp4.pack(*map(_gates_first, interleaved))
            down = mxfp4.pack(*self._packed(f"{name}.down_proj", (count, hidden, moe.width), ALL, share))
            router = Weight(table.tensor(Part(f"{layer}.mlp.router.weight", (count, hidden))))
            experts = Experts(router, gate_up, down, moe.top_k, moe.renormalize)
        else:
            experts = super()._experts(layer, moe)
        router_bias = table.tensor(Part(f"{layer}.mlp.router.bias", (count,)))
        gate_up_bias = table.tensor(
            Part(f"{name}.gate_up_proj_bias", (count, 2 * moe.width), columns=pairs), transform=_gates_first
        )
        down_bias = table.tensor(Part(f"{name}.down_proj_bias", (count, hidden)))
        return experts._replace(
            router=experts.router._replace(bias=router_bias),
            gate_up=experts.gate_up._replace(bias=gate_up_bias, activation=self.config.activation),
            # The ranks' results are summed, so only rank 0 adds this bias.
            down=experts.down._replace(bias=None if self.ranks.rank else down_bias),
        )

    def _expert_parts(self, name: str, moe: MoEConfig, expert: int) -> tuple[Part, Part, Part]:
        """In 16 bits, the experts are stacked as [experts, in, out]."""
        gate, up, down = super()._expert_parts(name, moe, expert)
        assert gate.alias and down.alias
        first, end, stacked = 2 * gate.rows.start, 2 * gate.rows.stop, gate.alias._replace(is_transposed=True)
        return (
            gate._replace(alias=stacked._replace(rows=slice(first, end, 2))),
            up._replace(alias=stacked._replace(rows=slice(first + 1, end, 2))),
            down._replace(alias=down.alias._replace(is_transposed=True)),
        )

    def _packed(self, name: str, whole: Shape, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """The codes and the scales of all experts' matrices in MXFP4. `whole` is [experts, out, in]."""
        count, height, width = whole
        if width % mxfp4.GROUP:
            raise ValueError(f"{name} has {width} inputs, but MXFP4 needs a multiple of {mxfp4.GROUP}")
        left, right, _ = columns.indices(width)
        shape = count, height, width // mxfp4.GROUP
        index, read = (ALL, rows, slice(left // mxfp4.GROUP, right // mxfp4.GROUP)), self.table.tensors.read
        codes = read(f"{name}_blocks", (*shape, mxfp4.GROUP // 2), index, torch.uint8)
        return codes, read(f"{name}_scales", shape, index, torch.uint8)


def _gates_first(x: Tensor) -> Tensor:
    """[experts, channels, ...] with the gate's channels, and then up's."""
    return torch.cat([x[:, 0::2], x[:, 1::2]], 1)
