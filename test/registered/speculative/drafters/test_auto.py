"""What `auto` chooses, fetches and gives up, with a hub that the test runs."""

import json
import logging
import os
import shlex
import shutil
import socket
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from huggingface_hub import constants
from msgspec.structs import replace

from srt.args.parser import parse_flags
from srt.args.server_args import TREE_FIELDS
from srt.errors import LaunchError
from srt.managers.messages import WorkerConfig
from srt.managers.worker.draft_chooser import DraftChooser
from srt.managers.worker.memory_plan import Memory, MemoryPlan
from srt.models.config import load_model_config
from srt.models.heads import catalog
from srt.models.small_models import small_models
from srt.speculative.drafters.model.auto import cached_choice
from srt.weights import pinned
from srt.weights.hub import fetch_head
from support.auto_models import train_head, write_target_and_hub
from support.ci_register import register_cpu_ci, run_file
from support.mock_hub import COMMIT, cache_by_hand, running_hub
from support.tiny_pins.sitecustomize import TINY

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

ROOMY = Memory(1 << 30, 1 << 30, kv_share=0.5, is_gpu=False, backend="cpu")
CHAIN = "--num-speculative-tokens 3"
REAL_PINS = dict(pinned.PINS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_target_and_hub(tmp_path_factory.mktemp("auto"))


@pytest.fixture(scope="module")
def target(files):
    return load_model_config(str(files[0]))


@pytest.fixture(autouse=True)
def hub(files, tmp_path, monkeypatch):
    with running_hub(files[1]) as hub:
        point_at(hub.url, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(pinned, "PINS", {TINY.name: TINY})
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
        yield hub


def point_at(url, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


def serve_args(flags="", model="m"):
    return parse_flags([model, *shlex.split(flags)], default_algorithm="auto")


@pytest.fixture
def choose(target, caplog):
    """The chooser, as a worker has it before any weight is read, and its line of the log."""

    def choose(flags="", memory=ROOMY, target=target):
        args = serve_args(flags, target.name)
        chooser = DraftChooser(
            WorkerConfig(args, target, None, cached_choice(args, target)), memory
        )
        with caplog.at_level(logging.INFO, "srt"):
            chooser.announce()
        chosen = chooser.config.args
        return SimpleNamespace(
            draft=chosen.speculative_draft_model_path or chosen.speculative_algorithm,
            line=caplog.messages[-1],
            plan=chooser.plan,
        )

    return choose


@pytest.mark.parametrize(
    ("flags", "algorithm"),
    [
        ("", "auto"),
        (CHAIN, "auto"),
        ("--speculative-ngram-min-match 2", "auto"),
        ("--speculative-algorithm NONE", None),
        ("--speculative-algorithm off", None),
        ("--spec-type none", None),
        ("--speculative-algorithm auto --spec-type ngram-mod", "NGRAM"),
        ("--speculative-token-map ids.pt", "EAGLE"),
        ("-md {hub}/head", "EAGLE"),
        ("--speculative-algorithm auto -md {hub}/small", "STANDALONE"),
    ],
)
def test_the_algorithm_of_alula_serve(files, flags, algorithm):
    assert serve_args(flags.format(hub=files[1])).speculative_algorithm == algorithm


def test_the_default_gives_way_to_a_config_file_and_is_not_launch_servers(tmp_path):
    (config := tmp_path / "flags.yaml").write_text("speculative-algorithm: off")
    assert serve_args(f"--config {config}").speculative_algorithm is None
    assert parse_flags(["m"]).speculative_algorithm is None
    with pytest.raises(LaunchError, match="cannot be used with --speculative-algorithm none"):
        serve_args(f"--config {config} {CHAIN}")


def test_a_pinned_model_is_fetched_once_with_no_token_and_no_pickle(choose, hub):
    first = choose()
    assert first.draft == "owner/small"
    assert "Downloaded owner/small at 1111111 (MIT, 1 MB)." in first.line
    assert all(path.startswith(f"/owner/small/resolve/{COMMIT}/") for path in hub.asked)
    assert {path.rpartition(".")[2] for path in hub.asked} == {"json", "safetensors"}
    assert not hub.tokens
    hub.asked.clear()
    assert "N-grams run beside it. Downloaded nothing" in choose().line
    assert "N-grams" not in choose(CHAIN).line
    assert not hub.asked


def test_a_draft_that_auto_fetched_can_be_named_with_no_hub(choose, hub):
    folder = choose().plan.config.draft.model.folder
    hub.asked.clear()
    assert str(fetch_head("owner/small")) == load_model_config("owner/small").folder == folder
    assert not hub.asked


def test_a_cached_main_branch_needs_no_hub(choose, files, hub, tmp_path, monkeypatch):
    monkeypatch.setitem(pinned.PINS, TINY.name, TINY._replace(commit="2" * 40))
    cache_by_hand(small := files[1] / "small", tmp_path / "cache", os.listdir(small))
    assert choose().plan.config.draft.model == load_model_config("owner/small")
    assert not hub.asked


@pytest.mark.parametrize(("commit", "draft"), [(COMMIT, "owner/small"), ("2" * 40, "NGRAM")])
def test_a_mirror_of_main_serves_if_that_is_the_pin(choose, hub, monkeypatch, commit, draft):
    monkeypatch.setitem(pinned.PINS, TINY.name, TINY._replace(commit=commit))
    hub.revisions = ["main"]
    assert choose().draft == draft
    assert any("safetensors" in path for path in hub.asked) == (draft != "NGRAM")


def test_a_download_waits_for_another_servers_and_stops_once_given_up(tmp_path, monkeypatch, hub):
    monkeypatch.setattr(pinned, "Thread", Mock())
    monkeypatch.setattr(pinned, "monotonic", count(step=100).__next__)
    download = pinned._Download(TINY)
    (blobs := tmp_path / "cache/models--owner--small/blobs").mkdir(parents=True)
    (blobs / "weights.incomplete").touch()
    assert not download.gives_up()
    assert download.gives_up()
    download._run()
    assert isinstance(download.folder.exception(), TimeoutError)
    assert len(hub.asked) == 1


def test_no_small_model_drafts_for_an_unknown_tokenizer(choose, files, hub, tmp_path):
    shutil.copytree(files[0], model := tmp_path / "model")
    (model / "tokenizer.json").unlink()
    assert choose(target=load_model_config(str(model))).draft == "NGRAM"
    assert not hub.asked


def test_the_order_of_choice(choose, files, target, hub, tmp_path, monkeypatch):
    monkeypatch.setitem(catalog.PUBLISHED_HEADS, "owner/big", "owner/head")
    named = replace(target, name="someone/Big-AWQ")
    chosen = choose(target=named)
    assert chosen.draft == "owner/small"
    assert "`hf download owner/head`" in chosen.line
    assert not any("head" in path or "big" in path.lower() for path in hub.asked)

    cache_by_hand(files[1] / "head", tmp_path / "cache", ["config.json", "model.safetensors"])
    assert choose(target=named).draft == "owner/head"
    trained = train_head(files[0], tmp_path / "trained")
    assert choose(target=named).draft == str(trained)
    config = json.loads((trained / "config.json").read_text())
    (trained / "config.json").write_text(json.dumps(config | {"target_hidden_size": 3}))
    chosen = choose(target=named)
    assert chosen.draft == "owner/head"
    assert f"Passed over the head {trained}." in chosen.line


@pytest.mark.parametrize("trouble", ["unplugged", "silent", "offline", "full", "unwritable"])
def test_with_no_download_there_are_ngrams(choose, hub, trouble, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        if trouble == "unplugged":
            hub.unplug()
        elif trouble == "silent":
            point_at(f"http://127.0.0.1:{silent.getsockname()[1]}", monkeypatch)
            monkeypatch.setattr(pinned, "_ANSWER_SECONDS", 0.1)
        elif trouble == "offline":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        elif trouble == "full":
            monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
        else:
            (tmp_path / "cache").touch()
        chosen = choose()
    assert chosen.draft == "NGRAM"
    assert "Passed over owner/small. Cannot download owner/small" in chosen.line


def test_flags_for_a_draft_model_are_not_given_up(choose, hub):
    hub.unplug()
    assert choose(CHAIN).draft == "NGRAM"
    with pytest.raises(LaunchError, match=r"quantization needs a draft model.*Cannot download"):
        choose("--speculative-draft-model-quantization sym_int4")


def test_online_learning_builds_on_the_small_model(choose, tmp_path):
    chosen = choose(f"--speculative-online-learning {tmp_path / 'learned'}")
    assert (chosen.draft, chosen.plan.config.draft.head_kind) == ("owner/small", "graft")


@pytest.mark.parametrize("flag", ["dflash-block-size", "num-draft-tokens"])
def test_a_dflash_block_is_a_chain(flag):
    args = serve_args(f"--speculative-algorithm DFLASH --speculative-{flag} 8")
    assert [getattr(args, name) for name in TREE_FIELDS] == [7, 1, 8]


@pytest.mark.parametrize("flags", ["", "--mem-fraction-static 0.5", "--max-total-tokens 300"])
def test_no_amount_of_memory_makes_the_context_shorter(choose, files, target, tmp_path, flags):
    train_head(files[0], tmp_path / "trained")
    plain, drafts = WorkerConfig(parse_flags(["m", *flags.split()]), target, None), set()
    for size in (int(2**19 * 1.2**step) for step in range(12)):
        memory = Memory(size, size, kv_share=0.5, is_gpu=False, backend="cpu")
        chosen, tokens = choose(flags, memory), MemoryPlan(plain, memory).tokens
        assert chosen.plan.tokens >= min(tokens, plain.args.max_total_tokens or 512)
        drafts.add(chosen.draft)
    assert {"NGRAM", str(tmp_path / "trained")} <= drafts
    assert None not in drafts


def test_nothing_is_fetched_that_there_is_no_room_for(choose, hub, target, monkeypatch):
    monkeypatch.setitem(pinned.PINS, TINY.name, TINY._replace(num_weights=20_000))
    plain = MemoryPlan(WorkerConfig(parse_flags(["m"]), target, None), ROOMY)
    size = plain.weights + plain.scratch + 512 * plain.slot + 10_000
    memory = Memory(size, size, kv_share=0.5, is_gpu=False, backend="cpu")
    assert choose("--max-total-tokens 512", memory).draft == "NGRAM"
    assert not hub.asked


@pytest.mark.parametrize(
    ("billions", "turn_id", "expected"),
    [
        (0.4, 1, []),
        (3, 151644, ["SmolLM2-135M-Instruct"]),
        (8, 1, ["SmolLM2-135M-Instruct"]),
        (8, 151644, ["Qwen3-0.6B", "SmolLM2-135M-Instruct"]),
    ],
)
def test_which_small_models_pay(target, tmp_path, monkeypatch, billions, turn_id, expected):
    monkeypatch.setattr(pinned, "PINS", REAL_PINS)
    added = [{"id": turn_id, "content": "<|im_start|>"}]
    (tmp_path / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    large = replace(target, folder=str(tmp_path), vocab_size=int(billions * 1e9 / 64))
    assert [pin.name.partition("/")[2] for pin in small_models(large)] == expected


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
