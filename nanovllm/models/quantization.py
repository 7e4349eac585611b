"""Reads `quantization_config`, the part of config.json that says how a checkpoint's matrices are stored.

A setting that would change the result and that we do not apply raises an error that names it.
"""

import re
from dataclasses import replace

from nanovllm.models.config import Quantization
from nanovllm.models.fields import MAX_SIZE, Fields
from nanovllm.ops import mxfp4
from nanovllm.ops.int4 import RUN
from nanovllm.options import checks

WHOLE_ROW = MAX_SIZE  # as a group size: no row is longer
_LINEAR = "Linear"  # compressed-tensors can name modules by their class
_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": Quantization("gptq", zeros_less_one=True),
    "auto_round:gptqmodel": Quantization("gptq"),
    "auto_round": Quantization("gptq"),
    "auto_round:auto_awq": Quantization("awq"),
}


def read_quantization(fields: Fields) -> Quantization | None:
    if not fields.values:
        return None
    return _METHODS[fields.choice("quant_method", _METHODS)](fields)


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
    fields.only("fmt", "e4m3")
    return Quantization("fp8", has_blocks=bool(fields.choice("weight_block_size", ([128, 128], None))))


def _awq(fields: Fields) -> Quantization:
    fields.only("bits", 4)
    fields.only("zero_point", True)
    for key in "version", "format":
        fields.choice(key, ("gemm", "GEMM"), "gemm")
    skipped = tuple(f".*{re.escape(name)}" for name in fields.list_of("modules_to_not_convert", list[str]))
    return Quantization("awq", (_group_size(fields),), skipped=skipped)


def _gptq(fields: Fields) -> Quantization:
    formats = {fields.choice(key, (None, "gptq", "gptq_v2")) for key in ("checkpoint_format", "format")}
    if formats == {"gptq", "gptq_v2"}:
        raise ValueError(f"{fields.name('checkpoint_format')} and {fields.name('format')} disagree")
    fields.only("is_marlin_format", False)
    fields.only("pack_dtype", "int32")
    _refuse_any(fields, "adapter", "rotation")
    dynamic = fields.section("dynamic")  # a pattern's modules have other settings, or with "-:" are skipped
    overrides = [dynamic.section(key) for key in dynamic.values if not key.startswith("-:")]
    settings = [fields, *(each.with_defaults(**fields.values) for each in overrides)]
    for each in settings:
        each.choice("bits", (4,))
        if each.flag("desc_act") and not each.flag("static_groups") and _group_size(each) != WHOLE_ROW:
            raise ValueError(f"{each.name('desc_act')} is not supported: a group must be consecutive inputs")
    skipped = tuple(_pattern(key[2:], fields.name("dynamic")) for key in dynamic.values if key[:2] == "-:")
    sizes = tuple(map(_group_size, settings))
    return Quantization("gptq", sizes, zeros_less_one="gptq_v2" not in formats, skipped=skipped)


def _auto_round(fields: Fields) -> Quantization:
    """It finds the codes in its own way, and stores them as GPTQ or AWQ does."""
    packing = fields.choice("packing_format", _AUTO_ROUND_PACKINGS, "auto_round:auto_gptq")
    extra = fields.section("extra_config")  # other settings for single modules
    kept = [name for name in extra.values if extra.section(name).get("bits") in (16, 32)]
    overrides = [extra.section(name) for name in extra.values.keys() - kept]
    settings = [fields, *(each.with_defaults(**fields.values) for each in overrides)]
    for each in settings:
        each.choice("bits", (4,))
        each.choice("data_type", ("int", "int_sym"), "int")
        each.choice("act_bits", (16, 32), 16)
    _refuse_any(fields, "rotation_config", "spinquant_config")
    sizes = tuple(dict.fromkeys(map(_group_size, settings)))
    skipped = _module_patterns(kept, fields.name("extra_config"))
    return replace(_AUTO_ROUND_PACKINGS[packing], group_sizes=sizes, skipped=skipped)


def _compressed_tensors(fields: Fields) -> Quantization:
    """A `kv_cache_scheme` is passed over: the cache is exact, unless `kv_cache_quant` says otherwise."""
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
        weights.only("type", "int")
        weights.choice("num_bits", (4,))
        weights.choice("actorder", (None, False, "weight", "static"))
        _refuse_any(group, "input_activations", "output_activations")
        is_grouped = weights.choice("strategy", ("group", "channel"), "group") == "group"
        sizes.append(_group_size(weights) if is_grouped else WHOLE_ROW)
        symmetric |= weights.flag("symmetric", True)
        targets += group.list_of("targets", list[str]) or [_LINEAR]
    if default == "pack-quantized" and not sizes:
        raise ValueError(f"{fields.name('config_groups')} describes no 4-bit weights")
    return Quantization(
        "compressed-tensors",
        tuple(sizes),
        has_zeros=not symmetric,
        has_blocks=has_blocks,
        targets=_module_patterns(targets, fields.name("config_groups")),
        skipped=_module_patterns(fields.list_of("ignore", list[str]) if sizes else [], fields.name("ignore")),
    )


def _mxfp4(fields: Fields) -> Quantization:
    """It covers only experts, so no linear layer is a target."""
    return Quantization("mxfp4", (mxfp4.GROUP,), targets=())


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


def _module_patterns(names: list[str], where: str) -> tuple[str, ...]:
    """compressed-tensors gives a regular expression after "re:", a class, or a module's whole name."""
    if _LINEAR in names:
        return ("",)
    return tuple(_pattern(name[3:], where) if name[:3] == "re:" else f"{re.escape(name)}$" for name in names)


def _pattern(text: str, where: str) -> str:
    return checks.parse(f"the pattern {text!r} of {where}", text, re.Pattern[str]).pattern


_METHODS = {
    "fp8": _fp8, "awq": _awq, "gptq": _gptq, "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors, "mxfp4": _mxfp4,
}  # fmt: skip
