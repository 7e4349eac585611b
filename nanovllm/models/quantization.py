"""Reads `quantization_config`, the part of config.json that says how a checkpoint's matrices are stored.

A setting that would change the result and that we do not apply raises an error that names it.
"""

import re
from dataclasses import dataclass

from nanovllm.models.fields import MAX_SIZE, Fields
from nanovllm.ops.int4 import RUN
from nanovllm.options import checks

WHOLE_ROW = MAX_SIZE  # as a group size: no row is longer
_LINEAR = "Linear"  # compressed-tensors can name modules by their class


@dataclass(frozen=True)
class Quantization:
    """In a real checkpoint the tensors that are present decide which modules are quantized.

    So `targets` and `skipped` matter only for dummy weights, and to say which tensor is missing.
    """

    method: str  # "fp8", "awq", "gptq" or "compressed-tensors"
    group_sizes: tuple[int, ...] = ()  # those that 4-bit matrices may have; empty if there are none
    has_zeros: bool = True  # if false, a matrix without stored zeros is symmetric
    zeros_less_one: bool = False  # GPTQ's first format stores zero - 1
    has_blocks: bool = False  # FP8 matrices have a scale for each block, and not for each row
    targets: tuple[re.Pattern[str], ...] = (re.compile(""),)
    skipped: tuple[re.Pattern[str], ...] = ()

    @property
    def is_4_bit(self) -> bool:
        return bool(self.group_sizes)

    def covers(self, module: str) -> bool:
        """Whether config.json says that the module is 4-bit."""
        # A checkpoint that has a vision tower too keeps the text model one level deeper.
        names = module, module.replace("model.", "model.language_model.", 1)
        is_target, is_skipped = (
            any(pattern.match(name) for pattern in patterns for name in names)
            for patterns in (self.targets, self.skipped)
        )
        return self.is_4_bit and is_target and not is_skipped


def read_quantization(fields: Fields) -> Quantization | None:
    if not fields.values:
        return None
    readers = {"fp8": _fp8, "awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors}
    return readers[fields.choice("quant_method", tuple(readers))](fields)


def check_option(option: str | None, stored: Quantization | None) -> None:
    """Raise unless the engine's `quantization` option suits the checkpoint."""
    if option is None or (stored and option == stored.method):
        return
    if not option.startswith("fp8"):
        found = f"is in the format {stored.method!r}" if stored else "is not quantized"
        raise ValueError(
            f"quantization={option!r}, but the checkpoint {found}. Leave the option out, or use 'fp8' or "
            "'fp8_w8a8': only those can be made while loading"
        )
    if stored and stored.is_4_bit:
        raise ValueError(f"quantization={option!r} cannot apply to a 4-bit checkpoint: leave the option out")


def _fp8(fields: Fields) -> Quantization:
    fields.choice("fmt", ("e4m3",), "e4m3")
    fields.choice("weight_block_size", ([128, 128],))
    return Quantization("fp8", has_blocks=True)


def _awq(fields: Fields) -> Quantization:
    fields.choice("bits", (4,), 4)
    fields.choice("zero_point", (True,), True)
    for key in "version", "format":
        fields.choice(key, ("gemm", "GEMM"), "gemm")
    skipped = [f".*{re.escape(name)}" for name in _names(fields, "modules_to_not_convert")]
    return Quantization(
        "awq", (_group_size(fields),), skipped=_compile(skipped, fields, "modules_to_not_convert")
    )


def _gptq(fields: Fields) -> Quantization:
    formats = {fields.choice(key, (None, "gptq", "gptq_v2")) for key in ("checkpoint_format", "format")}
    if formats == {"gptq", "gptq_v2"}:
        raise ValueError(f"{fields.name('checkpoint_format')} and {fields.name('format')} disagree")
    fields.choice("is_marlin_format", (False,), False)
    fields.choice("pack_dtype", ("int32",), "int32")
    _refuse_any(fields, "adapter", "rotation")
    dynamic = fields.section("dynamic")  # a pattern's modules have other settings, or with "-:" are skipped
    overrides = [dynamic.section(key) for key in dynamic.values if not key.startswith("-:")]
    settings = [fields, *(each.with_defaults(**fields.values) for each in overrides)]
    for each in settings:
        each.choice("bits", (4,))
        if each.flag("desc_act") and not each.flag("static_groups") and _group_size(each) != WHOLE_ROW:
            raise ValueError(f"{each.name('desc_act')} is not supported: a group must be consecutive inputs")
    skipped = _compile(
        [key.removeprefix("-:") for key in dynamic.values if key.startswith("-:")], fields, "dynamic"
    )
    sizes = tuple(map(_group_size, settings))
    return Quantization("gptq", sizes, zeros_less_one="gptq_v2" not in formats, skipped=skipped)


def _compressed_tensors(fields: Fields) -> Quantization:
    fp8_formats = "float-quantized", "naive-quantized"
    default = fields.choice("format", (*fp8_formats, "pack-quantized", "mixed-precision"))
    _refuse_any(fields, "transform_config")
    if fields.section("sparsity_config").get("format") != "dense":  # then the zeros are stored like any value
        _refuse_any(fields, "sparsity_config")
    groups, sizes, symmetric, targets = fields.section("config_groups"), [], False, []
    has_blocks = False
    for group in map(groups.section, groups.values):
        weights = group.section("weights")
        if group.choice("format", (*fp8_formats, "pack-quantized"), default) in fp8_formats:
            weights.choice("type", ("float",))
            weights.choice("num_bits", (8,))
            if weights.choice("strategy", ("channel", "tensor", "block")) == "block":
                weights.choice("block_structure", ([128, 128],))
                has_blocks = True
            continue
        weights.choice("type", ("int",), "int")
        weights.choice("num_bits", (4,))
        weights.choice("actorder", (None, False, "weight", "static"))
        _refuse_any(group, "input_activations", "output_activations")
        _refuse_any(fields, "kv_cache_scheme")
        is_grouped = weights.choice("strategy", ("group", "channel"), "group") == "group"
        sizes.append(_group_size(weights) if is_grouped else WHOLE_ROW)
        symmetric |= weights.flag("symmetric", True)
        targets += _names(group, "targets") or [_LINEAR]
    if default == "pack-quantized" and not sizes:
        raise ValueError(f"{fields.name('config_groups')} describes no 4-bit weights")
    return Quantization(
        "compressed-tensors",
        tuple(sizes),
        has_zeros=not symmetric,
        has_blocks=has_blocks,
        targets=_module_patterns(targets, fields, "config_groups"),
        skipped=_module_patterns(_names(fields, "ignore") if sizes else [], fields, "ignore"),
    )


def _group_size(fields: Fields) -> int:
    if fields.get("group_size") == -1:
        return WHOLE_ROW
    if (size := fields.size("group_size", 128)) % RUN:
        raise checks.refuse(fields.name("group_size"), f"a multiple of {RUN}, or -1 for a whole row", size)
    return size


def _refuse_any(fields: Fields, *keys: str) -> None:
    for key in keys:
        if fields.get(key):
            raise ValueError(f"{fields.name(key)} is not supported")


def _names(fields: Fields, key: str) -> list[str]:
    if not all(isinstance(name, str) for name in fields.list_of(key)):
        raise checks.refuse(fields.name(key), "a list of strings", fields.get(key))
    return fields.list_of(key)


def _module_patterns(names: list[str], fields: Fields, key: str) -> tuple[re.Pattern[str], ...]:
    """compressed-tensors gives a regular expression after "re:", a class, or a module's whole name."""
    patterns = [name[3:] if name.startswith("re:") else f"{re.escape(name)}$" for name in names]
    return _compile([""] if _LINEAR in names else patterns, fields, key)


def _compile(patterns: list[str], fields: Fields, key: str) -> tuple[re.Pattern[str], ...]:
    try:
        return tuple(map(re.compile, patterns))
    except re.error as error:
        raise ValueError(f"{fields.name(key)} has the bad pattern {error.pattern!r}: {error}") from None
