"""GGUF files and hub models through launch_server, from empty caches."""

import json

import pytest

from gguf_export import export_gguf
from srt.models.config import load_model_config
from support.ci_register import register_cpu_ci, run_file
from support.mock_hub import cache_by_hand, running_hub
from support.server import running_server, starting_server
from support.tiny_models import EOS, START, edit_json, write_model

register_cpu_ci(est_time=25, suite="base-b-test-cpu")

SMALL = ("--max-total-tokens", 512)
CHAT = {"model": "any", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 8}
PROMPT_TOKENS = len("^user\nhi$^assistant\n")  # a token for each marker and each character
EOT_ID = 258


@pytest.fixture
def empty_caches(tmp_path):
    folders = {"HF_HOME": "huggingface", "HF_HUB_CACHE": "hub", "XDG_CACHE_HOME": "cache"}
    return {name: str(tmp_path / folder) for name, folder in folders.items()}


def respell(folder, spellings):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        text = (folder / name).read_text()
        for old, new in spellings.items():
            text = text.replace(old, new)
        (folder / name).write_text(text)


def chat(server, **fields):
    reply = server.json("/v1/chat/completions", CHAT | fields)
    return reply["choices"][0], reply["usage"]


def test_a_gguf_file(tmp_path, empty_caches):
    source = write_model(tmp_path / "source", vocab_size=260)
    markers = {START: "<\uff5cnew▁turn\uff5c>", EOS: "<\uff5cend▁of▁turn\uff5c>"}
    respell(source, markers | {f"<{EOT_ID}>": "<|eot_id|>"})
    path = tmp_path / "model.gguf"
    config = load_model_config(str(source))
    export_gguf(config, path, "llama-bpe", amend=lambda it: it.add_sampling_top_k(1))

    with running_server(*SMALL, model=path, env=empty_caches) as server:
        greedy, usage = chat(server, temperature=0)
        assert usage["prompt_tokens"] == PROMPT_TOKENS
        assert [chat(server, seed=seed)[0] for seed in range(3)] == 3 * [greedy]
        ended, usage = chat(server, logit_bias={str(EOT_ID): 100})
        assert (ended["finish_reason"], usage["completion_tokens"]) == ("stop", 1)


@pytest.mark.slow
def test_a_gguf_file_with_an_unknown_tokenizer(tmp_path, empty_caches):
    path = tmp_path / "model.gguf"
    export_gguf(load_model_config(str(write_model(tmp_path / "source"))), path, "new-split")
    with starting_server(*SMALL, model=path, env=empty_caches) as server:
        assert server.process.wait(120) == 1
        assert "new-split" in server.log()
        assert "--tokenizer-path" in server.log()


def test_hub_models(tmp_path, empty_caches):
    """The target's cached copy has only its config and one shard. The draft is not cached."""
    target = write_model(tmp_path / "published/target", vocab_size=260, max_shard_size="300KB")
    edit_json(target / "generation_config.json", eos_token_id=[0, EOT_ID])
    (draft := tmp_path / "published/draft/Q8").mkdir(parents=True)
    export_gguf(load_model_config(str(target)), draft / "x.gguf", "gpt-2", tensors_a_file=12)
    index = target / "model.safetensors.index.json"
    shards = {
        name: f"part-{it}" for name, it in json.loads(index.read_text())["weight_map"].items()
    }
    edit_json(index, weight_map=shards)
    for path in list(target.glob("model-*")):
        path.rename(target / f"part-{path.name}")
    cache_by_hand(target, tmp_path / "hub", ["config.json", index.name, min(shards.values())])

    flags = ("--speculative-draft-model-path", "owner/draft/Q8/x-00001-of-00002.gguf", *SMALL)
    with running_hub(tmp_path / "published") as hub:
        env = empty_caches | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        with running_server(*flags, model="owner/target", env=env) as server:
            ended, usage = chat(server, logit_bias={str(EOT_ID): 100})
            assert (ended["finish_reason"], usage["prompt_tokens"]) == ("stop", PROMPT_TOKENS)
            assert server.json("/server_info")["speculative_algorithm"] == "STANDALONE"


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
