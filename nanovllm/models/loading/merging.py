"""Merges a LoRA adapter into a model's tensors, as they are read. Neither of the two is changed."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from nanovllm.models.config import ModelConfig
from nanovllm.models.fields import naming
from nanovllm.models.loading.adapters import Adapter
from nanovllm.models.loading.names import EMBEDDING, LM_HEAD, plain_name
from nanovllm.models.loading.tensors import META, GivenTensors, Index, Shape, Tensors

_KEY = re.compile(r"(.*?)\.(lora_\w+(?:\.weight|\.bias)?|trainable_tokens_delta|[^.]*)")  # module and kind
# transformers stacks a layer's experts into two tensors. These are one expert's matrices in each.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_TOKENS = "trainable_tokens_delta"  # despite the name, these rows replace the embedding's


class MergedTensors(Tensors):
    """The tensors of `base`, with the adapter's changes. Those that the adapter holds whole replace them."""

    def __init__(self, base: Tensors, adapter: Adapter, tensors: Mapping[str, Tensor], model: ModelConfig):
        self.device, self._base, self._adapter = base.device, base, adapter
        self._misfit = f"{adapter.file} does not fit the model"
        self._modules: dict[str, tuple[int, float]] = {}  # those that change, with their rank and scale
        own: dict[str, Tensor] = {}
        with naming(self._misfit):
            for module, kind, tensor, rank_and_scale in _by_module(adapter, tensors, model):
                own[f"{module}.{kind}"] = tensor
                if kind.startswith("lora_") or module not in self._modules:
                    self._modules[module] = rank_and_scale
        self._own = GivenTensors(own, base.device)
        self._stacks = {re.sub(r"\.\d+\.\w+$", "", each) for each in self._modules if ".experts." in each}
        self._last: dict[tuple[str, Index], Tensor] = {}  # a matrix may be read in many parts

    def shape_of(self, name: str) -> Shape | None:
        if self._is_new_bias(name) and (shape := self._base.shape_of(name.removesuffix("bias") + "weight")):
            return shape[:1]
        return self._base.shape_of(name)

    def read(self, name: str, shape: Shape, index: Index, dtype: torch.dtype) -> Tensor:
        if not (self._changes(name) or self._is_new_bias(name)):
            return self._base.read(name, shape, index, dtype)
        is_stack = name.rpartition(".")[2] in _STACKS
        if is_stack and not index:
            return torch.stack([self.read(name, shape, (expert,), dtype) for expert in range(shape[0])])
        expert, index = (index[:1], index[1:]) if is_stack else ((), index)
        if (name, expert) not in self._last:
            self._last = {(name, expert): self._merged(name, shape, expert)}
        return self._last[name, expert][index].to(dtype, copy=True, memory_format=torch.contiguous_format)

    def check_all_read(self, model: ModelConfig) -> None:
        self._last = {}
        self._base.check_all_read(model)
        with naming(self._misfit):
            self._own.check_all_read(model)

    def _changes(self, name: str) -> bool:
        module, _, kind = name.rpartition(".")
        return module in (self._stacks if kind in _STACKS else self._modules)

    def _is_new_bias(self, name: str) -> bool:
        return self._adapter.has_biases and name.endswith(".bias") and name not in self._base

    def _merged(self, name: str, shape: Shape, expert: Index) -> Tensor:
        """The whole tensor in fp32, or one expert's matrix of it."""
        module, _, kind = name.rpartition(".")
        if self._is_new_bias(name):
            values = torch.zeros(shape, device=self.device)
        elif name in self._own:  # the base must have what is replaced, but its vocabulary may be another
            self._base.read(name, self._base.shape_of(name) or shape, (slice(0),), torch.float32)
            values = torch.empty(shape, device=self.device)
        else:
            values = self._base.read(name, shape, expert, torch.float32).clone()
        with naming(self._misfit):
            if not expert:
                self._apply(module, kind, values)
            else:
                for matrix, rows in zip(_STACKS[kind], values.chunk(len(_STACKS[kind]))):
                    self._apply(f"{module}.{expert[0]}.{matrix}", "weight", rows)
        return values

    def _apply(self, module: str, kind: str, values: Tensor) -> None:
        """Change the module's tensor in place."""

        def own(suffix: str, *shape: int) -> Tensor:
            return self._own.read(f"{module}.{suffix}", shape, (), torch.float32)

        def has(suffix: str) -> bool:
            return f"{module}.{suffix}" in self._own

        rank, scale = self._modules.get(module, (0, 0.0))
        if has(kind):
            values.copy_(own(kind, *values.shape))
        if kind == "bias" and has("lora_B.bias"):
            values += scale * own("lora_B.bias", *values.shape)
        if kind != "weight" or values.dim() != 2:
            return
        if has(_TOKENS):
            rows = self._adapter.trained_rows(module, len(values))
            values[rows] = own(_TOKENS, len(rows), values.shape[1])
        if has("lora_embedding_A"):  # an embedding's rows are its inputs, so it is a linear layer transposed
            values, names = values.T, ("lora_embedding_A", "lora_embedding_B")
        elif has("lora_A.weight"):
            names = "lora_A.weight", "lora_B.weight"
        else:
            return
        a, b = own(names[0], rank, values.shape[1]), own(names[1], len(values), rank)
        lengths = own("lora_magnitude_vector", len(values)) if has("lora_magnitude_vector") else None
        if self.device == META:  # only the shapes are being checked
            return
        if self._adapter.init in ("pissa", "olora") and names[0] == "lora_A.weight":
            values -= _initial_product(values, self._adapter.init, rank, scale)
        values.addmm_(b, a, alpha=scale)
        if lengths is not None:  # DoRA trains the length of each row by itself
            values *= (lengths / values.norm(dim=1))[:, None]


def _initial_product(matrix: Tensor, init: object, rank: int, scale: float) -> Tensor:
    """scale * B @ A before training, which PiSSA and OLoRA take out of the base model's matrix."""
    if init == "olora":
        q, r = torch.linalg.qr(matrix)
        return scale * q[:, :rank] @ r[:rank]
    u, s, v = torch.linalg.svd(matrix, full_matrices=False)
    return (u[:, :rank] * s[:rank]) @ v[:rank]


def _by_module(
    adapter: Adapter, tensors: Mapping[str, Tensor], model: ModelConfig
) -> Iterator[tuple[str, str, Tensor, tuple[int, float]]]:
    """Each tensor's module and kind, the tensor, and the module's rank and scale. Experts come one by one."""
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(key)):
            raise ValueError(f"it has a tensor named {key!r}")
        path, kind = match.groups()
        module = plain_name(f"{path}.").removesuffix(".")
        if not (model.moe and module.endswith(model.names.experts)):
            is_router = module.endswith(model.names.router) and adapter.has_parameters
            yield module, kind, tensor, adapter.rank_and_scale(path, "weight" if is_router else "")
            if kind == _TOKENS and model.tied_embeddings and f"{module}.weight" == EMBEDDING:
                yield LM_HEAD.removesuffix(".weight"), kind, tensor, (0, 0.0)
            continue
        if model.moe.is_interleaved:
            raise ValueError(f"it changes {path}, and an adapter of gpt-oss's experts is not supported")
        count, stack = model.moe.num_experts, kind
        if kind.startswith("lora_"):
            # A is [experts * rank, in] and B is [out, rank * experts]. That shows which stack they change.
            a, b = (tensors.get(f"{path}.lora_{letter}.weight", tensor) for letter in "AB")
            if a.dim() != 2 or b.shape[1:] != a.shape[:1] or len(a) % count:
                raise ValueError(f"{path} is not a LoRA of {count} experts")
            is_down = (len(b), a.shape[1]) == (model.hidden_size, model.moe.width)
            stack = "down_proj" if is_down else "gate_up_proj"
            each_a, each_b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
            tensor = each_a if tensor is a else each_b
        if stack not in _STACKS or tensor.dim() != 3 or len(tensor) != count:
            raise ValueError(f"the model has no place for {key}")
        matrices, rank_and_scale = _STACKS[stack], adapter.rank_and_scale(path, stack)
        # The gate and the up matrix share A.
        parts = [tensor] * 2 if kind == "lora_A.weight" else tensor.chunk(len(matrices), 1)
        kind = "weight" if kind == stack else kind
        for matrix, part in zip(matrices, parts):
            for expert, values in enumerate(part):
                yield f"{module}.{expert}.{matrix}", kind, values, rank_and_scale
