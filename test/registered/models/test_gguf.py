"""GGUF files, against what the gguf package unpacks from them."""

import logging
import shutil

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from gguf_export import export_gguf
from srt.errors import LaunchError
from srt.models.checkpoint import widen
from srt.models.config import load_model_config
from srt.models.formats.gguf_index import GgufTensor
from srt.models.formats.gguf_tensors import read_gguf_tensor
from srt.models.hub import fetch_model, fetch_tokenizer
from srt.sampling.params import SamplingParams
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args, tokenizer_of, tree_args
from support.logits import TOKENS, error_of, logits_of
from support.quantized_models import write_source
from support.refusals import assert_refused
from support.tiny_models import SMOLLM, load_reference

register_cpu_ci(est_time=15, suite="base-a-test-cpu")

Kind = gguf.GGMLQuantizationType
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("source"), family="llama")


def export(source, folder, kind="Q8_0", *, split="gpt-2", values="", **options):
    """`values` is the type of the matrices that make the attention's values."""

    def kind_of(name):
        return values if values and "attn_v" in name else kind

    export_gguf(load_model_config(str(source)), folder / "model.gguf", split, kind_of, **options)
    return folder / "model.gguf"


def expected_logits(source, kind):
    model = load_reference(source)
    for weight in model.parameters():
        if weight.dim() == 2:
            stored = gguf.quantize(weight.numpy(), Kind[kind])
            weight.copy_(torch.from_numpy(gguf.dequantize(stored, Kind[kind])))
    return logits_of(model, TOKENS)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("Q4_0", {"family": "llama", "attention_bias": True}),
        ("Q8_0", {"family": "llama", "rope_parameters": LLAMA3, "max_position_embeddings": 9000}),
        ("Q8_0", {"family": "qwen2", "tie_word_embeddings": True, "rope_parameters": YARN}),
        ("Q4_0", {"family": "qwen3"}),
        ("BF16", {"family": "llama"}),
        ("F16", {"family": "qwen2"}),
    ],
    ids=str,
)
def test_logits(tmp_path, kind, config):
    source = write_source(tmp_path / "source", **config)
    model, expected = export(source, tmp_path, kind), expected_logits(source, kind)
    assert error_of(model, expected) < 1e-5
    assert error_of(model, expected, "cpu") < 0.05


@pytest.mark.parametrize(
    ("kind", "scales_at", "bits", "allowed"),
    [
        ("Q4_0", [0], 4, 0),
        ("Q8_0", [0], 8, 0),
        ("Q4_1", [0, 2], 4, 1e-3),
        ("Q4_K", [0, 2], 4, 1e-3),
        ("Q5_K", [0, 2], 8, 0.01),
        ("Q6_K", [208], 8, 0.01),
        ("IQ4_NL", [0], 8, 0.01),
    ],
)
def test_random_blocks_unpack_as_in_the_gguf_package(tmp_path, kind, scales_at, bits, allowed):
    random, (weights, size) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[Kind[kind]]
    blocks = random.integers(256, size=(40, 512 // weights, size), dtype=np.uint8)
    for at in scales_at:
        scales = random.normal(0, 0.01, (*blocks.shape[:2], 1)).astype(np.float16)
        scales[at % 7] = 0
        blocks[..., at : at + 2] = scales.view(np.uint8)
    (path := tmp_path / "blocks").write_bytes(bytes(96) + blocks.tobytes())
    matrix = read_gguf_tensor(GgufTensor(str(path), kind, (40, 512), 96, blocks.size))
    matrix.stored_parts()  # raises if float16 cannot hold it
    expected = torch.from_numpy(gguf.dequantize(blocks.reshape(40, -1), Kind[kind]))
    assert matrix.bits == bits
    assert ((widen(matrix) - expected).norm(dim=1) <= allowed * expected.norm(dim=1)).all()


def test_other_types_are_converted_with_a_notice(source, tmp_path, caplog):
    model = export(source, tmp_path, "Q8_0", values="Q5_0")
    with caplog.at_level(logging.WARNING):
        InProcess(model, max_total_tokens=64, quantization="gguf", load_format="gguf")
    assert "converted to 8 bits" in caplog.text
    assert "2 Q5_0" in caplog.text
    assert error_of(model, expected_logits(source, "Q8_0")) < 0.15


def test_a_model_in_several_files(source, tmp_path):
    export(source, tmp_path, tensors_a_file=8)
    first, second, _ = sorted(tmp_path.glob("*.gguf"))
    assert error_of(first, expected_logits(source, "Q8_0")) < 1e-5
    second.unlink()
    assert_refused(first, second.name, "not a file")


def test_a_file_that_was_replaced_is_read_anew(source, tmp_path):
    for kind in ("Q8_0", "Q4_0"):
        assert error_of(export(source, tmp_path, kind), expected_logits(source, kind)) < 1e-5


def test_as_target_and_as_draft(source, tmp_path):
    model = export(source, tmp_path, "Q4_0")
    request = (TOKENS[:20], SamplingParams(temperature=0, max_new_tokens=24))
    [plain] = InProcess(model, max_total_tokens=128).generate(request)
    drafting = {**draft_args(model), **tree_args(3, 2, 6)}
    [drafted] = InProcess(model, max_total_tokens=128, **drafting).generate(request)
    assert drafted.token_ids == plain.token_ids


def test_the_tokenizer_and_the_chat_template_come_from_the_file(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source", ignore=shutil.ignore_patterns("chat*"))
    for path in fetch_model(SMOLLM).glob("tokenizer*"):
        shutil.copy(path, folder)
    model = export(folder, tmp_path, split="smollm")
    ours = AutoTokenizer.from_pretrained(fetch_tokenizer(str(model)))
    theirs = AutoTokenizer.from_pretrained(fetch_model(SMOLLM))
    text = "<|im_start|>It's  1921,\n\n   12 cafés 灯台 🙂 x=3.14<|im_end|>"
    assert ours.encode(text) == tokenizer_of(fetch_model(SMOLLM)).encode(text).ids
    assert ours.decode(ours.encode(text)) == text
    chat = [{"role": "user", "content": "Hello"}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert ours.eos_token_id == theirs.eos_token_id


def test_a_sentencepiece_tokenizer(source, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "<0x21>", "▁", "a", "b", "ab", "▁a", "▁ab"]
    kinds = [
        gguf.TokenType[it] for it in ("UNKNOWN", "CONTROL", "CONTROL", "BYTE", *6 * ["NORMAL"])
    ]

    def amend(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(pieces)
        writer.add_token_types(kinds)
        writer.add_token_scores([-float(index) for index in range(len(pieces))])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
        writer.add_add_bos_token(True)

    folder = fetch_tokenizer(str(export(source, tmp_path, amend=amend)))
    tokenizer = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    assert tokenizer.encode("ab aab!").tokens == ["<s>", "▁ab", "▁a", "ab", "<0x21>"]
    assert tokenizer.decode([9, 8, 7, 3]) == "ab aab!"


@pytest.mark.parametrize(("split", "start"), [("llama-bpe", [1]), ("qwen2", [])])
def test_the_start_token_when_the_file_does_not_say(source, tmp_path, split, start):
    model = export(source, tmp_path, split=split, amend=lambda it: it.add_bos_token_id(1))
    tokenizer = AutoTokenizer.from_pretrained(fetch_tokenizer(str(model))).backend_tokenizer
    assert tokenizer.encode("ab").ids == [*start, 2, 3]


def test_a_scale_that_is_not_a_number(source, tmp_path):
    model = export(source, tmp_path)
    gguf.GGUFReader(model, "r+").tensors[0].data[0, :2] = 255
    assert_refused(model, "unusable weights", "NaN")


def test_a_tokenizer_of_an_unknown_kind_is_not_guessed(source, tmp_path, caplog):
    folder = fetch_model(str(export(source, tmp_path, split="new-split")))
    assert not (folder / "tokenizer.json").exists()
    assert "new-split" in caplog.text


ONES = np.ones(16, np.float32)


@pytest.mark.parametrize(
    ("amend", "said"),
    [
        (lambda it: it.add_string("general.architecture", "gemma3"), ["gemma3", "qwen3"]),
        (lambda it: it.kv_data[0].pop("llama.block_count"), ["has no block_count"]),
        (lambda it: it.add_expert_count(8), ["llama.expert_count to 8"]),
        (lambda it: it.add_rope_dimension_count(16), ["llama.rope.dimension_count to 16"]),
        (lambda it: it.add_tensor("blk.0.ffn_exp.weight", ONES), ["not use", "blk.0.ffn_exp"]),
        (lambda it: it.add_tensor("rope_freqs.weight", 2 * ONES), ["rope_freqs.weight"]),
        (lambda it: it.add_block_count(3), ["no tensor model.layers.2."]),
        (lambda it: it.add_feed_forward_length(64), ["[384, 128]", "[64, 128]"]),
    ],
)
def test_unsupported_files(source, tmp_path, amend, said):
    assert_refused(export(source, tmp_path, amend=amend), *said)


@pytest.mark.parametrize("length", [0, 100, -100])
def test_a_file_that_is_cut_short(source, tmp_path, length):
    model = export(source, tmp_path)
    model.write_bytes(model.read_bytes()[:length])
    assert_refused(model, "Cannot read", "model.gguf", "cut short")


def test_a_folder_of_files_is_not_a_model(source, tmp_path):
    model = export(source, tmp_path)
    assert_refused(tmp_path, f"name the file: {model}")
    with pytest.raises(LaunchError, match="revision"):
        fetch_model(str(model), "v2")


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
