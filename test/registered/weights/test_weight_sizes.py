"""The bytes that are planned for weights, against those that loading them then takes."""

import pytest
import torch

from gguf_export import export_gguf
from srt.backends import create_backend
from srt.backends.intel_xpu.panels import Panels
from srt.backends.matrix_ops import MatrixOps
from srt.models.config import load_model_config
from srt.models.decoder import Decoder
from srt.models.shard import WHOLE, Shard
from srt.models.weight_cache.plain_data import flatten
from srt.models.weight_counts import layer_weight_count
from srt.models.weight_sizes import (
    AS_STORED,
    HOLDINGS,
    read_bytes,
    weight_bytes,
)
from srt.weights.quantized import runs_of
from srt.weights.quantizers import quantize
from support.ci_register import register_cpu_ci, run_file
from support.quantized_models import (
    FP8_BLOCKS,
    GPTQ,
    fp8_with,
    gptq,
    rounding_with,
    write_mxfp4,
    write_quantized_copy,
    write_source,
)
from support.tiny_models import GEMMA4_SMALL, GPT_OSS, edit_json, write_model

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

CPU = torch.device("cpu")
SIZES = {"vocab_size": 320, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
FORMATS = {
    "FP8 blocks": (FP8_BLOCKS, fp8_with("weight_scale_inv", 128, 128)),
    "FP8 rows": ({"quant_method": "fbgemm_fp8"}, fp8_with("weight_scale", 1)),
    "FP8 tensors": ({"quant_method": "fp8"}, fp8_with("weight_scale")),
    "GPTQ, symmetric": (GPTQ, rounding_with(gptq, symmetric=True)),
    "GPTQ, 8 bits with zeros": (GPTQ | {"bits": 8}, rounding_with(gptq, 8)),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    new = tmp_path_factory.mktemp
    source = write_source(new("source"), family="llama", **SIZES)
    folders = {
        name: write_quantized_copy(source, new("copy"), *it)[0] for name, it in FORMATS.items()
    }
    experts = SIZES | {"hidden_size": 160, "num_local_experts": 32}
    folders["MXFP4"] = write_mxfp4(write_model(new("gpt-oss"), **GPT_OSS | experts), new("copy"))[0]
    folders["GGUF"] = new("gguf") / "model.gguf"
    kinds = {"attn_v": "Q5_1", "attn_k": "F16", "ffn_up": "MXFP4", "ffn_gate": "TQ2_0"}
    export_gguf(
        *(load_model_config(str(source)), folders["GGUF"], "gpt-2"),
        lambda name: kinds.get(name.split(".")[-2], "Q8_0"),
    )
    folders["tables in layers"] = write_model(
        new("gemma"), **GEMMA4_SMALL | {"vocab_size": 256, "vocab_size_per_layer_input": 256}
    )
    folders["tied, with an lm_head"] = source
    edit_json(source / "config.json", tie_word_embeddings=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(new("cache")))
        return {name: load_model_config(str(folder)) for name, folder in folders.items()}


def pack_for_arc(self, weight, quantization=None, importance=None):
    """Its kernels are not needed for this."""
    runs = (
        quantize(run, quantization) if quantization and isinstance(run, torch.Tensor) else run
        for run in runs_of(weight)
    )
    return [
        Panels.of_plain(run.half(), 16)
        if isinstance(run, torch.Tensor)
        else Panels.of_quantized(run, 16, CPU)
        for run in runs
    ]


def loaded_bytes(config, backend, quantization, shard):
    backend = create_backend(backend, CPU, torch.float16, True)
    model = Decoder(config, backend, 8, quantization=quantization, shard=shard)
    weights = [model.embedding, model.unembedding, *(it.loaded.weights for it in model.layers)]
    return sum(it.nbytes for it in flatten(weights, backend.ops.detach)[1] if it.ndim > 1)


@pytest.mark.parametrize("backend", ["cpu", "torch_native", "intel_xpu"])
@pytest.mark.parametrize(
    ("name", "quantization", "shard"),
    [
        *((name, None, WHOLE) for name in (*FORMATS, "MXFP4", "GGUF", "tied, with an lm_head")),
        *((name, None, Shard(1, 2)) for name in ("FP8 blocks", "FP8 rows", "MXFP4", "GGUF")),
        *((name, "sym_int4", WHOLE) for name in ("FP8 blocks", "GGUF")),
        ("tables in layers", "sym_int8", WHOLE),
    ],
    ids=lambda it: f"{it.size} ranks" if isinstance(it, Shard) else it,
)
def test_the_plan_is_what_is_loaded(models, name, quantization, shard, backend, monkeypatch):
    """Triton holds matrices as torch_native does."""
    holding = HOLDINGS.get(backend, AS_STORED)
    if backend == "intel_xpu":
        monkeypatch.setattr(MatrixOps, "pack_weight", pack_for_arc)
        backend = "torch_native"
    planned = weight_bytes(models[name], 2, quantization, shard, holding)
    assert planned == loaded_bytes(models[name], backend, quantization, shard)


def test_a_pass_does_not_read_the_tables_in_layers(models):
    config = models["tables in layers"]
    tables = config.num_layers * 256 * GEMMA4_SMALL["hidden_size_per_layer_input"]
    assert layer_weight_count(config) - layer_weight_count(config, active=True) == tables
    assert weight_bytes(config, 2, None) - read_bytes(config, 2, None) == 2 * tables


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
