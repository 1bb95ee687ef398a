"""Reads a config's `quantization_config`, and refuses what the unpackers would get wrong.

Bits and groups may differ by matrix, so unpackers take them from the tensors' shapes.
"""

from typing import Any, Literal

import msgspec

from srt.errors import LaunchError

METHODS = ("awq", "gptq", "compressed-tensors", "gguf")


class QuantizedFormat(msgspec.Struct, frozen=True):
    method: str  # one of METHODS
    bits: int  # of most of the layers' matrices, once loaded
    group_size: int | None = None  # None for one group a row
    zeros_stored_less: int = 0  # GPTQ's first format stores each zero point less 1


class _Awq(msgspec.Struct):
    bits: Literal[4] = 4
    group_size: int = 128
    zero_point: bool = True
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"  # the newer name for `version`
    backend: str = "autoawq"


class _Gptq(msgspec.Struct):
    bits: Literal[4, 8]
    group_size: int = 128
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None  # the newer name
    is_marlin_format: bool = False
    pack_dtype: Literal["int32"] = "int32"


class _Rounding(msgspec.Struct):
    num_bits: Literal[4, 8] = 8
    type: Literal["int"] = "int"
    strategy: Literal["tensor", "channel", "group", "token"] | None = None
    group_size: int | None = None


class _ConfigGroup(msgspec.Struct):
    weights: _Rounding
    input_activations: _Rounding | None = None
    output_activations: None = None


class _Sparsity(msgspec.Struct):
    format: Literal["dense"] = "dense"


class _CompressedTensors(msgspec.Struct):
    config_groups: dict[str, _ConfigGroup]
    format: Literal["pack-quantized", "int-quantized", "naive-quantized", "mixed-precision"]
    kv_cache_scheme: None = None
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None


def read_format(name: str, settings: Any) -> QuantizedFormat | None:
    if settings is None:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method not in METHODS:
        raise LaunchError(
            f"{name}'s quantization_config has the quant_method {method!r}. Supported: "
            f"{', '.join(METHODS)}. Or give the unquantized model and --quantization sym_int4."
        )
    try:
        return _read(method, settings)
    except ValueError as error:  # msgspec's errors too
        raise LaunchError(
            f"{name}'s quantization_config is a kind of {method} that is not supported: {error}"
        ) from error


def _read(method: str, settings: dict[str, Any]) -> QuantizedFormat:
    if method == "awq":
        awq = msgspec.convert(settings, _Awq)
        if not awq.zero_point or awq.backend == "llm-awq":
            raise ValueError("zero_point must be true, and backend must not be llm-awq")
        return QuantizedFormat(method, awq.bits, _group_size(awq.group_size))
    if method == "gptq":
        gptq = msgspec.convert(settings, _Gptq)
        if gptq.is_marlin_format:
            raise ValueError("is_marlin_format is true")
        is_first_format = (gptq.checkpoint_format or gptq.format or "gptq") == "gptq"
        return QuantizedFormat(method, gptq.bits, _group_size(gptq.group_size), +is_first_format)
    if method == "gguf":  # written by gguf_folder.py
        return msgspec.convert(settings | {"method": method}, QuantizedFormat)
    compressed = msgspec.convert(settings, _CompressedTensors)
    if compressed.transform_config:
        raise ValueError("it has a transform_config")
    if not compressed.config_groups:
        raise ValueError("config_groups is empty")
    weights = [group.weights for group in compressed.config_groups.values()]
    sizes = [_group_size(it.group_size) for it in weights]
    return QuantizedFormat(method, weights[0].num_bits, sizes[0])


def _group_size(size: int | None) -> int | None:
    if size is None or size == -1:
        return None
    if size < 1 or size % 32:
        raise ValueError(f"group_size is {size}, and must be -1 or a multiple of 32")
    return size
