"""Makes a GGUF model look like any other: a cached folder with its config, its tokenizer and an
index of its tensors. The weights stay where they are."""

import hashlib
import json
import logging
import os
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np

from srt.errors import LaunchError
from srt.models.families import FAMILIES, Settings
from srt.models.formats.gguf_index import (
    EXACT_TYPES,
    FLOAT_TYPES,
    INDEX_FILE,
    INDEX_VERSION,
    GgufTensor,
)

logger = logging.getLogger(__name__)

_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_SIZES = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_ROPE_DIVISORS = "rope_freqs.weight"
# The ways to split a text into words that transformers reproduces; `smollm` is added below.
_KNOWN_SPLITS = ("gpt-2", "llama3", "llama-bpe", "qwen2", "deepseek-r1-qwen", "tekken", "smollm")
_SPLITS_WITH_A_START = ("llama3", "llama-bpe", "tekken")


def folder_for(files: Sequence[Path]) -> Path:
    """`files`: the model's parts in order, usually one."""
    files = [path.absolute() for path in files]
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    key = hashlib.sha256(repr((INDEX_VERSION, stamps)).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "alula" / "gguf"
    if not (folder := cache / key).exists():
        logger.info("Reading the config and the tokenizer of %s", files[0].name)
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                (made := Path(scratch, key)).mkdir()
                _describe(files, made)
                made.rename(folder)
        except OSError as error:
            if not folder.exists():  # else another server made it meanwhile
                raise LaunchError(
                    f"Cannot write to {cache}: {error}. Set XDG_CACHE_HOME to another folder."
                ) from error
    return folder


def _describe(files: Sequence[Path], folder: Path) -> None:
    readers = [_open(path) for path in files]
    tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
    divisors = tensors.pop(_ROPE_DIVISORS, None)
    try:
        config = _config(readers[0], tensors)
        if divisors is not None:
            config["rope_parameters"] |= _llama3_scaling(divisors.data, config["rope_parameters"])
    except KeyError as error:
        raise LaunchError(f"{files[0]} has no {error.args[0]}.") from error
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise LaunchError(f"{files[0]} is not supported: {error}.") from error

    interleaved = config["head_dim"] if config["model_type"] == "llama" else 0
    index = {
        _our_name(tensor.name): GgufTensor(
            str(path),
            tensor.tensor_type.name,
            tuple(reversed(tensor.shape.tolist())),
            tensor.data_offset,
            tensor.n_bytes,
            interleaved if re.search(r"\.attn_[qk]\.", tensor.name) else 0,
        )
        for path, reader in zip(files, readers, strict=True)
        for tensor in reader.tensors
        if tensor.name in tensors
    }
    (folder / INDEX_FILE).write_bytes(msgspec.json.encode(index))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_tokenizer(files[0], readers[0], folder)


def _open(path: Path) -> gguf.GGUFReader:
    try:
        reader = gguf.GGUFReader(path)
    except Exception as error:  # a bad file fails wherever NumPy first trips over it
        raise LaunchError(
            f"Cannot read {path} as GGUF: {error}. If it is cut short, delete {path.resolve()} "
            "and fetch it again."
        ) from error
    if reader.byte_order != "I":
        raise LaunchError(f"{path} is for machines with the other byte order.")
    return reader


def _value(reader: gguf.GGUFReader, key: str) -> Any:
    return reader.fields[key].contents() if key in reader.fields else None


def _config(reader: gguf.GGUFReader, tensors: dict[str, gguf.ReaderTensor]) -> Settings:
    kind = _value(reader, "general.architecture")
    if not (family := next((it for it in FAMILIES if it.model_type == kind), None)):
        supported = ", ".join(it.model_type for it in FAMILIES)
        raise ValueError(f"its architecture is {kind}, and not one of {supported}")
    unread = {
        key.removeprefix(f"{kind}."): field.contents()
        for key, field in reader.fields.items()
        if key.startswith(f"{kind}.")
    }
    config = {ours: unread.pop(theirs) for ours, theirs in _SIZES.items()}
    heads = config["num_attention_heads"]
    head_size = unread.pop("attention.key_length", config["hidden_size"] // heads)
    vocab_size = int(tensors["token_embd.weight"].shape[-1])
    ends = (_value(reader, f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom"))
    has_bfloat16 = any(tensor.tensor_type.name == "BF16" for tensor in tensors.values())
    config |= {
        "architectures": [family.architecture],
        "model_type": kind,
        "dtype": "bfloat16" if has_bfloat16 else "float16",
        "vocab_size": vocab_size,
        "head_dim": head_size,
        "num_key_value_heads": unread.pop("attention.head_count_kv", heads),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "tie_word_embeddings": "output.weight" not in tensors,
        "bos_token_id": _value(reader, "tokenizer.ggml.bos_token_id"),
        "eos_token_id": [token for token in ends if token is not None] or None,
        "rope_parameters": _rope(unread),
        "quantization_config": _quantization(tensors),
    }
    implied = {"attention.value_length": head_size, "rope.dimension_count": head_size}
    for key, value in unread.items():
        if value and value != {**implied, "vocab_size": vocab_size}.get(key):
            raise ValueError(f"it sets {kind}.{key} to {value}")
    return config


def _rope(unread: Settings) -> Settings:
    rope = {"rope_type": "default", "rope_theta": unread.pop("rope.freq_base", 10000.0)}
    unread.pop("rope.scaling.finetuned", None)  # says how the model was made
    if (kind := unread.pop("rope.scaling.type", "none")) != "none":
        rope |= {"rope_type": kind, "factor": unread.pop("rope.scaling.factor")}
    if kind == "yarn":
        length = unread.pop("rope.scaling.original_context_length")
        rope["original_max_position_embeddings"] = length
    return rope


def _llama3_scaling(divisors: np.ndarray, rope: Settings) -> Settings:
    """GGUF has no settings for Llama 3's scaling, only what it divides each frequency by."""
    factor, low, high, length = float(divisors.max()), 1.0, 4.0, 8192
    frequencies = rope["rope_theta"] ** -np.linspace(0, 1, len(divisors), endpoint=False)
    kept = ((length * frequencies / (2 * np.pi) - low) / (high - low)).clip(0, 1)
    is_llama3 = np.allclose(1 / divisors, kept + (1 - kept) / factor, rtol=1e-3)
    if rope["rope_type"] != "default" or not is_llama3:
        raise ValueError(f"{_ROPE_DIVISORS} holds another scaling than Llama 3's")
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": length,
    }


def _quantization(tensors: dict[str, gguf.ReaderTensor]) -> Settings:
    weights: Counter[int] = Counter()
    for name, tensor in tensors.items():
        kind = tensor.tensor_type.name
        if name.startswith("blk."):
            weights[16 if kind in FLOAT_TYPES else EXACT_TYPES.get(kind, 8)] += tensor.n_elements
    return {"quant_method": "gguf", "bits": max(weights, key=weights.__getitem__), "group_size": 32}


def _our_name(name: str) -> str:
    """An unknown name stays as it is, and is refused later as unused."""
    module, _, last = name.rpartition(".")
    if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and match[2] in _LAYER_MODULES:
        return f"model.layers.{match[1]}.{_LAYER_MODULES[match[2]]}.{last}"
    return f"{_MODULES[module]}.{last}" if module in _MODULES else name


def _write_tokenizer(path: Path, reader: gguf.GGUFReader, folder: Path) -> None:
    """With none written, the launch asks for --tokenizer-path."""
    from tokenizers import pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    kind, split = (_value(reader, f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    if kind != "llama" and (kind != "gpt2" or split not in _KNOWN_SPLITS):
        logger.warning("%s has a tokenizer of an unknown kind: %s, %s", path.name, kind, split)
        return
    try:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(path.parent, gguf_file=path.name)
    except Exception as error:  # transformers raises a dozen kinds for a bad file
        raise LaunchError(f"Cannot read the tokenizer in {path}: {error!r}") from error
    if split == "smollm":
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    starts = _value(reader, "tokenizer.ggml.add_bos_token")
    if starts is None:  # llama.cpp's defaults
        starts = kind == "llama" or split in _SPLITS_WITH_A_START
    if starts and tokenizer.bos_token:
        tokenizer.add_bos_token = True
    tokenizer.save_pretrained(folder)
