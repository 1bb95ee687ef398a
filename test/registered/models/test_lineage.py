"""A copy of a published model is known as that model, and a fine-tune is not."""

import shutil

import pytest
from msgspec.structs import replace

from gguf_export import export_gguf
from srt.models import lineage
from srt.models.config import load_model_config
from srt.models.lineage import Lineage, norm_fingerprint
from support.ci_register import register_cpu_ci, run_file
from support.tiny_models import write_model

register_cpu_ci(est_time=2, suite="base-a-test-cpu")

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model_config(str(write_model(tmp_path_factory.mktemp("models") / "tiny")))


@pytest.fixture
def as_gguf(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def as_gguf(keys):
        def amend(writer):
            for key, value in keys.items():
                writer.add_string(f"general.{key}", value)

        export_gguf(model, path := tmp_path / "model.gguf", "gpt-2", amend=amend)
        return load_model_config(str(path))

    return as_gguf


@pytest.mark.parametrize(
    ("name", "is_copy"),
    [
        (LLAMA, True),
        ("unsloth/llama-3.1-8b-instruct", True),
        ("a/Llama-3.1-8B-Instruct-AWQ-INT4", True),
        ("a/Llama-3.1-8B-Instruct-quantized.w4a16", True),
        ("a/Llama-3.1-8B-Instruct-FP8-dynamic", True),
        ("a/meta-llama_Llama-3.1-8B-Instruct-GGUF", True),
        ("meta-llama/Llama-3.1-8B", False),
        ("a/Llama-3.1-8B-Instruct-abliterated-GGUF", False),
        ("a/Llama-3.1-8B-Instruct-2507", False),
        ("a/Medical-Llama-3.1-8B-Instruct", False),
    ],
)
def test_by_its_repository(model, tmp_path, name, is_copy):
    assert Lineage(replace(model, name=name)).is_copy_of(LLAMA) == is_copy
    snapshot = tmp_path / f"models--{name.replace('/', '--')}" / "snapshots/1"
    shutil.copytree(model.folder, snapshot)
    assert Lineage(replace(model, folder=str(snapshot))).is_copy_of(LLAMA) == is_copy


@pytest.mark.parametrize(
    ("card", "is_copy"),
    [
        (f"base_model: {LLAMA}\nbase_model_relation: quantized", True),
        (f"base_model:\r\n- {LLAMA}\r\nbase_model_relation: quantized\r", True),
        (f"base_model: {LLAMA}", False),
        (f"base_model: {LLAMA}\nbase_model_relation: finetune", False),
        (f"base_model: [{LLAMA}, a/b]\nbase_model_relation: quantized", False),
        ("base_model: [", False),
    ],
)
def test_by_its_card_and_not_by_its_folders_name(model, tmp_path, card, is_copy):
    folder = shutil.copytree(model.folder, tmp_path / LLAMA)
    (folder / "README.md").write_text(f"---\n{card}\n---\n# Card", "utf-8-sig")
    copy = replace(model, name=str(folder), folder=str(folder))
    assert Lineage(copy).is_copy_of(LLAMA) == is_copy


@pytest.mark.parametrize(
    ("keys", "is_copy"),
    [
        ({"name": "Llama 3.1 8B Instruct"}, True),
        ({"name": "Out", "source.repo_url": f"https://huggingface.co/{LLAMA}"}, True),
        ({"name": "Poet", "base_model.0.repo_url": f"https://huggingface.co/{LLAMA}"}, False),
    ],
)
def test_by_the_keys_of_a_gguf_file(as_gguf, keys, is_copy):
    assert Lineage(as_gguf(keys)).is_copy_of(LLAMA) == is_copy


def test_by_the_norm_of_a_nameless_gguf_file(model, as_gguf, monkeypatch):
    nameless = as_gguf({})
    assert not Lineage(nameless).is_copy_of(LLAMA)
    monkeypatch.setitem(lineage.KNOWN_NORMS, norm_fingerprint(model), LLAMA)
    assert Lineage(nameless).is_copy_of(LLAMA)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
