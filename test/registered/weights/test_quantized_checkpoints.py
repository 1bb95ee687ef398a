"""AWQ, GPTQ and compressed-tensors, and conversion at load. The writers here are held to the
formats' own libraries in test_format_libraries.py."""

import json
import logging

import pytest
import torch

from srt.models import decoder
from srt.models.config import load_model_config
from srt.models.heads.configs import TrainedFor
from srt.models.heads.folder import read_head_config
from srt.sampling.params import SamplingParams
from srt.training.trainers import trainer_class
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args, tree_args
from support.logits import INT8_STEP, TOKENS, error_of, logits_of, split_logits
from support.quantized_models import (
    AWQ,
    GPTQ,
    W4A16,
    awq,
    compressed,
    compressed_bytes,
    compressed_words,
    gptq,
    round_matrix,
    rounding_with,
    write_quantized_copy,
    write_source,
)
from support.refusals import assert_refused
from support.tiny_models import edit_json, edit_tensors, load_reference

register_cpu_ci(est_time=12, suite="base-a-test-cpu")

UP = "model.layers.1.mlp.up_proj"


def mixed(module, weight):
    """Settings by module, as GPTQModel's `dynamic` makes them, and a quantized output matrix."""
    if "1.mlp.gate" in module or "0.self_attn.o" in module:
        return None
    bits, size = (8, 32) if "down" in module or "lm_head" in module else (4, 64)
    rounded = round_matrix(weight, bits, size, symmetric=False, order_seed=None)
    return gptq(rounded), rounded.weights()


FORMATS = {
    "AWQ": (AWQ, rounding_with(awq)),
    "GPTQ": (GPTQ, rounding_with(gptq, symmetric=True)),
    "GPTQ, act-order": (GPTQ, rounding_with(gptq, act_order=True)),
    "GPTQ, 8 bits by row": (GPTQ | {"bits": 8, "group_size": -1}, rounding_with(gptq, 8, -1)),
    "GPTQ v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, rounding_with(lambda it: gptq(it, 0))),
    "GPTQ, v2's zeros unannounced": (
        GPTQ | {"sym": True},
        rounding_with(lambda it: gptq(it, 0), symmetric=True),
    ),
    "GPTQ, mixed": (GPTQ, mixed),
    "W4A16, act-order": (W4A16, rounding_with(compressed_words, act_order=True)),
    "W8A8": (compressed("int-quantized"), rounding_with(compressed_bytes, 8, -1, symmetric=True)),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("source"))


def written(source, folder, name):
    """The quantized checkpoint, and transformers' logits for the weights that it holds."""
    quantized, twin = write_quantized_copy(source, folder, *FORMATS[name])
    return quantized, logits_of(load_reference(twin), TOKENS)


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_used_as_they_are_stored(source, tmp_path, name):
    model, expected = written(source, tmp_path, name)
    assert error_of(model, expected) < 1e-5
    assert error_of(model, expected, "cpu") < 0.04  # its activations have 8 bits


@pytest.mark.parametrize(
    ("name", "size"), [("AWQ", 2), ("GPTQ, act-order", 2), ("GPTQ, act-order", 4), ("W8A8", 4)]
)
def test_shards_add_up_to_the_whole(tmp_path, name, size):
    source = write_source(tmp_path / "source", family="qwen3", attention_bias=True)
    model, expected = written(source, tmp_path, name)
    logits = split_logits(model, size)
    torch.testing.assert_close(logits, expected[-1], rtol=0, atol=1e-3)


def test_stacked_matrices_with_unlike_orders_keep_their_values(source, tmp_path):
    def pack(module, weight):
        rounded = round_matrix(weight, 4, 64, symmetric=False, order_seed=sum(module.encode()))
        return gptq(rounded), rounded.weights()

    model, twin = write_quantized_copy(source, tmp_path, GPTQ, pack)
    assert error_of(model, logits_of(load_reference(twin), TOKENS)) < 1e-5


def test_fewer_bits_at_load_err_more(source):
    expected = logits_of(load_reference(source), TOKENS)
    int8, asym_int4, sym_int4 = (
        error_of(source, expected, "cpu", quantization=name)
        for name in ("sym_int8", "asym_int4", "sym_int4")
    )
    assert 0.001 < int8 < 0.06 * INT8_STEP < asym_int4 < sym_int4 < 0.45


def test_a_quantized_checkpoint_is_converted_only_to_fewer_bits(source, tmp_path):
    model, expected = written(source, tmp_path / "8", "W8A8")
    assert error_of(model, expected, quantization="sym_int8") < 0.04
    assert 0.06 < error_of(model, expected, quantization="sym_int4") < 0.45
    model, expected = written(source, tmp_path / "4", "AWQ")
    assert error_of(model, expected, quantization="sym_int4") < 0.04


@pytest.mark.parametrize("kind", ["eagle", "eagle3"])
def test_a_head_that_is_planned_for_a_quantized_qwen_serves_it(tmp_path, kind):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    source = write_source(tmp_path / "source", rope_parameters=yarn, num_hidden_layers=6)
    target, _ = write_quantized_copy(source, tmp_path, *FORMATS["GPTQ, mixed"])
    described = load_model_config(str(target))
    head, layers = trainer_class(kind).plan(TrainedFor.of(described), described, None)
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape) for name, shape in head.shapes(layers).items()}
    (tmp_path / "head").mkdir()
    head.write(tmp_path / "head", layers, tensors)
    _, read = read_head_config(tmp_path / "head", described)
    assert read.attentions[0].rope == described.attentions[0].rope

    request = (TOKENS[:20], SamplingParams(temperature=0, max_new_tokens=12))
    drafting = {**draft_args(tmp_path / "head", "EAGLE"), **tree_args(3, 2, 6)}
    [plain] = InProcess(target, max_total_tokens=64).generate(request)
    [drafted] = InProcess(target, max_total_tokens=64, **drafting).generate(request)
    assert drafted.token_ids == plain.token_ids


def test_a_slow_conversion_reports_its_progress(source, monkeypatch, caplog):
    monkeypatch.setattr(decoder, "monotonic", iter(range(0, 1000, 10)).__next__)
    with caplog.at_level(logging.INFO):
        InProcess(source, max_total_tokens=64, quantization="asym_int4")
    assert "to asym_int4: 1 of 2 layers, 10 s to go" in caplog.text


@pytest.mark.parametrize(
    ("name", "flag", "draft_flag"),
    [("AWQ", "awq", "sym_int4"), ("GPTQ, act-order", None, None), (None, "asym_int4", "unquant")],
)
def test_speculation_gives_the_plain_text(source, tmp_path, name, flag, draft_flag):
    target = written(source, tmp_path, name)[0] if name else source
    common = {"max_total_tokens": 256, "quantization": flag}
    request = (TOKENS[:20], SamplingParams(temperature=0, max_new_tokens=40))
    [plain] = InProcess(target, **common).generate(request)
    drafting = {**draft_args(source), **tree_args(3, 2, 6)}
    drafting["speculative_draft_model_quantization"] = draft_flag
    [drafted] = InProcess(target, **common, **drafting).generate(request)
    [unrounded] = InProcess(source, max_total_tokens=256).generate(request)
    assert drafted.token_ids == plain.token_ids != unrounded.token_ids


def test_flags_that_disagree_with_the_checkpoint(source, tmp_path):
    model, _ = write_quantized_copy(source, tmp_path, *FORMATS["AWQ"])
    assert_refused(model, "--quantization gptq", "is in awq", quantization="gptq")
    assert_refused(source, "--quantization awq", "not quantized", "sym_int4", quantization="awq")
    assert_refused(source, "--load-format is gguf", "safetensors", load_format="gguf")
    draft = {**draft_args(source), "speculative_draft_model_quantization": "awq"}
    assert_refused(model, "--speculative-draft-model-quantization awq", "not quantized", **draft)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"zero_point": False}, "zero_point"),
        (AWQ | {"group_size": 16}, "group_size is 16"),
        (GPTQ | {"bits": 3}, "bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (compressed("int-quantized", strategy="block"), "block"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (W4A16 | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "format gptq_v2"),
        (GPTQ | {"data_type": "mx_fp"}, "data_type"),
        (AWQ | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (compressed("pack-quantized", block_structure=[128, 128]), "block_structure"),
        (W4A16 | {"config_groups": {"g": {"weights": {}, "format": "marlin-24"}}}, "marlin-24"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_settings(source, tmp_path, settings, said):
    model, _ = write_quantized_copy(source, tmp_path, settings, lambda *_: None)
    assert_refused(model, "quantization_config", said)


@pytest.mark.parametrize(
    ("name", "part", "tensor", "said"),
    [
        ("AWQ", "qweight", None, "no tensor"),
        ("AWQ", "qzeros", None, "no qzeros"),
        ("AWQ", "qweight", torch.zeros(384, 16).int(), "[384, 16]"),
        ("AWQ", "scales", torch.full((2, 384), torch.nan), "NaN"),
        ("AWQ", "scales", torch.ones(2, 100), "384 outputs"),
        ("AWQ", "g_idx", torch.zeros(128).int(), "not use"),
        ("GPTQ", "g_idx", torch.full((128,), 2).int(), "group index"),
        ("GPTQ", "bias", torch.ones(384), "not use"),
        ("W4A16, act-order", "weight_shape", torch.tensor([384, 120]), "[384, 120]"),
        ("W8A8", "weight_scale", None, "no weight_scale"),
        ("W8A8", "weight_scale", torch.ones(384, 3), "multiple of 32"),
    ],
)
def test_bad_tensors(source, tmp_path, name, part, tensor, said):
    model, _ = write_quantized_copy(source, tmp_path, *FORMATS[name])
    edit_tensors(model, {f"{UP}.{part}": tensor})
    assert_refused(model, said)
    assert_refused(model, UP)


def test_quantized_tensors_with_no_word_of_it_in_the_config(source, tmp_path):
    model, _ = write_quantized_copy(source, tmp_path, *FORMATS["GPTQ"])
    edit_json(model / "config.json", quantization_config=None)
    assert_refused(model, "no tensor", "q_proj.weight")


def state_elsewhere(model, place, settings):
    """`place` is a file's name, or the path of a key in the config."""
    if place.endswith(".json"):
        (model / place).write_text(json.dumps(settings))
    else:
        outer, _, inner = place.partition(".")
        edit_json(model / "config.json", **{outer: {inner: settings} if inner else settings})


@pytest.mark.parametrize(
    ("name", "place", "settings"),
    [
        ("W8A8", "compression_config", compressed("int-quantized")),
        ("AWQ", "text_config.quantization_config", AWQ),
        ("AWQ", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("GPTQ, act-order", "quantize_config.json", {"bits": 4, "group_size": 64, "sym": False}),
    ],
)
def test_settings_that_are_kept_elsewhere(source, tmp_path, name, place, settings):
    model, expected = written(source, tmp_path, name)
    edit_json(model / "config.json", quantization_config=None)
    state_elsewhere(model, place, settings)
    assert error_of(model, expected) < 1e-5


@pytest.mark.parametrize(
    ("place", "settings", "said"),
    [
        ("compression_config", compressed("nvfp4-pack-quantized"), "nvfp4"),
        ("text_config.compression_config", {"quant_method": "hqq"}, "hqq"),
        ("quantization", {"group_size": 64, "bits": 4}, "MLX"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVFP4"),
        ("quantize_config.json", {"bits": 3}, "bits"),
        ("quantize_config.json", GPTQ | {"checkpoint_format": "gptq_v2"}, "differ"),
    ],
)
def test_unsupported_settings_that_are_kept_elsewhere(source, tmp_path, place, settings, said):
    model, _ = write_quantized_copy(source, tmp_path, *FORMATS["GPTQ"])
    state_elsewhere(model, place, settings)
    assert_refused(model, f"{place} ", said)


def test_notes_on_how_a_checkpoint_was_made_are_allowed(source, tmp_path):
    notes = {
        "damp_percent": 0.1,
        "meta": {"quantizer": ["a:1"]},
        "iters": 200,
        "switched_off": None,
    }
    model, _ = write_quantized_copy(source, tmp_path, GPTQ | notes, lambda *_: None)
    state_elsewhere(model, "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": True})
    state_elsewhere(model, "hf_quant_config.json", {"quantization": {"quant_algo": None}})
    stored = load_model_config(str(model)).quantized
    assert (stored.method, stored.bits, stored.group_size) == ("gptq", 4, 64)


@pytest.mark.parametrize(
    ("name", "settings", "part"),
    [
        ("GPTQ, act-order", GPTQ | {"desc_act": True}, "g_idx"),
        ("W4A16, act-order", compressed("pack-quantized", actorder="group"), "weight_g_idx"),
        ("W4A16, act-order", compressed("pack-quantized", symmetric=False), "weight_zero_point"),
    ],
)
def test_a_tensor_that_a_setting_calls_for_must_be_there(source, tmp_path, name, settings, part):
    model, _ = write_quantized_copy(source, tmp_path, settings, FORMATS[name][1])
    edit_tensors(model, {f"{UP}.{part}": None})
    assert_refused(model, UP, f"no {part}")


def test_zero_biases_and_activation_scales_are_allowed(source, tmp_path, caplog):
    model, expected = written(source, tmp_path, "W8A8")
    edit_tensors(model, {f"{UP}.bias": torch.zeros(384), f"{UP}.input_scale": torch.ones(1)})
    with caplog.at_level(logging.INFO):
        assert error_of(model, expected) < 1e-5
    assert f"{UP}.input_scale" in caplog.text


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
