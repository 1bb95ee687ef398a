"""`alula serve` with no flag, empty caches and a mock hub: it comes up, whatever goes wrong."""

import contextlib
import re
import sys
from pathlib import Path

import pytest
import torch

from srt.args.server_args import ServerArgs
from srt.errors import LaunchError
from srt.managers.messages import WorkerConfig
from srt.managers.worker import speculation_builder, worker
from srt.managers.worker.draft_chooser import DraftChooser
from srt.managers.worker.memory_plan import Memory
from srt.managers.worker.step import StepRunner
from srt.managers.worker.worker import Worker
from srt.model_executor.device import Cpu
from srt.models.config import load_model_config
from srt.sampling.params import SamplingParams
from srt.speculative.speculation import FixedTree
from support.auto_models import train_head, write_target_and_hub
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess
from support.mock_hub import running_hub
from support.published_models import write_published
from support.server import LAUNCH_SERVER, running_server, starting_server
from support.small_card import SmallCard
from support.tiny_models import GPT_OSS, QWEN35, edit_tensors, write_model
from support.tiny_pins import sitecustomize

register_cpu_ci(est_time=180, suite="nightly-cpu", nightly=True)

ALULA_SERVE = (sys.executable, "-m", "srt.cli", "serve")
LOADING = "srt.managers.worker.draft_builder:DraftBuilder.load"
CAPTURING = "srt.managers.worker.step:StepRunner.capture"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_target_and_hub(tmp_path_factory.mktemp("auto"))


@pytest.fixture
def hub(files):
    with running_hub(files[1]) as hub:
        yield hub


@pytest.fixture
def serve(files, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(Path(sitecustomize.__file__).parent)}

    def serve(*flags, broken=None, model=files[0], start=running_server):
        planted = {"ALULA_TEST_BROKEN": broken} if broken else {}
        flags = ("--dtype", "float32", *flags)
        return start(*flags, model=model, program=ALULA_SERVE, env=env | planted)

    return serve


def answer(server):
    return server.generate("abc abc ab", temperature=0, max_new_tokens=24, ignore_eos=True)["text"]


@pytest.fixture(scope="module")
def plain_answer(files):
    with running_server("--dtype", "float32", model=files[0], program=LAUNCH_SERVER) as server:
        assert chosen(server) == (None, None)
        assert "Auto chose" not in server.log()
        return answer(server)


def chosen(server):
    info = server.json("/server_info")
    return info["speculative_algorithm"], info["speculative_draft_model_path"]


def the_line(server):
    [line] = re.findall("Auto chose .*", server.log())
    return line


def test_a_first_launch_downloads_and_a_second_needs_no_hub(serve, hub, plain_answer):
    for downloaded in ("owner/small at", "nothing"):
        with serve() as server:
            assert chosen(server) == ("STANDALONE", "owner/small")
            assert f"Downloaded {downloaded}" in the_line(server)
            assert answer(server) == plain_answer
        hub.unplug()


def test_a_corrupt_head_and_then_a_fault_in_capturing(serve, files, tmp_path, plain_answer):
    edit_tensors(head := train_head(files[0], tmp_path / "head"), {"fc.weight": None})
    with serve(broken=CAPTURING) as server:
        assert chosen(server) == ("NGRAM", None)
        assert re.search(f"{head}.*fc.weight.* owner/small.*planted fault", the_line(server))
        assert answer(server) == plain_answer
    with serve("--speculative-algorithm", "EAGLE", start=starting_server) as server:
        assert server.process.wait(120) == 1
        assert "fc.weight" in server.log()


@pytest.mark.parametrize(
    ("broken", "expected"), [(LOADING, "STANDALONE"), (CAPTURING, "NGRAM")], ids=["load", "capture"]
)
def test_rank_0_falls_back_alone(serve, files, tmp_path, plain_answer, broken, expected):
    train_head(files[0], tmp_path / "head")
    with serve("--tp-size", 2, broken=broken) as server:
        assert chosen(server)[0] == expected
        assert "planted fault" in the_line(server)
        assert answer(server) == plain_answer


def test_replicas_share_one_download(serve, hub, plain_answer):
    pytest.importorskip("sglang_router")
    with serve("--dp-size", 2) as server:
        assert answer(server) == plain_answer
        assert server.log().count("Auto chose STANDALONE") == 2
        assert server.log().count("Downloading owner/small at") == 1


def test_a_checkpoints_own_head_takes_the_tree_flags(serve, hub, tmp_path):
    model, _ = write_published(tmp_path, **QWEN35)
    with serve("--num-speculative-tokens", 2, model=model) as server:
        assert chosen(server) == ("EAGLE", str(model))
        assert "its MTP head" in the_line(server)
        answer(server)
        assert server.state()["rounds"] > 0
        assert not hub.asked


def test_no_card_is_too_small_for_auto_that_holds_plain_decoding(files, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cpu, "get_device_name", lambda: "a small card", raising=False)
    train_head(files[0], tmp_path / "head")
    target, algorithms = load_model_config(str(files[0])), set()

    def launch(algorithm, size):
        limits = {"max_running_requests": 2, "chunked_prefill_size": 16, "disable_cuda_graph": True}
        args = ServerArgs(model_path=target.name, speculative_algorithm=algorithm, **limits)
        with (card := SmallCard(size)).allocator:
            return Worker(WorkerConfig(args, target, None), card).info

    for size in (1000 << 10, 1800 << 10, 2400 << 10, 8 << 20):
        with contextlib.suppress(LaunchError):
            plain = None
            plain = launch(None, size)
        if plain:
            auto = launch("auto", size)
            assert auto.num_slots >= min(plain.num_slots, plain.context_length)
            algorithms.add(auto.resolved_args["speculative_algorithm"])
    assert {"NGRAM", "EAGLE"} <= algorithms


@pytest.mark.parametrize("family", [{}, QWEN35, GPT_OSS], ids=["dense", "hybrid", "sliding"])
def test_ngrams_run_in_plain_decodings_memory(family, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cpu, "get_device_name", lambda: "a small card", raising=False)
    settings = {"head_dim": 64, "max_position_embeddings": 512, "mtp_num_hidden_layers": 0}
    model = write_model(tmp_path, **family | settings)
    limits = {"max_running_requests": 8, "chunked_prefill_size": 64, "disable_cuda_graph": True}
    greedy = SamplingParams(temperature=0, max_new_tokens=8, stop_token_ids=())
    requests = [([2 + it, 3, 4] * 10, greedy) for it in range(8)]
    # The planner may find that no draft pays, and this takes all that there is room for.
    monkeypatch.setattr(speculation_builder, "AdaptiveTree", lambda *given: FixedTree(*given[:5]))
    run_round, rows = StepRunner.run_round, []

    def counted(runner, jobs):
        rows.append(sum(len(job.token_slots) + len(job.spare_slots) for job in jobs))
        return run_round(runner, jobs)

    def serve(algorithm):
        monkeypatch.setattr(worker, "open_device", lambda _: card)
        with (card := SmallCard(6 << 20)).allocator:
            engine = InProcess(model, dtype="float32", speculative_algorithm=algorithm, **limits)
            return engine.worker.info, [it.token_ids for it in engine.generate(*requests)]

    plain, expected = serve(None)
    monkeypatch.setattr(StepRunner, "run_round", counted)
    auto, answers = serve("auto")
    assert auto.resolved_args["speculative_algorithm"] == "NGRAM"
    assert auto.num_slots == plain.num_slots < 8 * plain.context_length
    assert (auto.num_states, auto.num_window_slots) == (plain.num_states, plain.num_window_slots)
    assert answers == expected
    assert 8 < rows[-1] <= max(rows) <= 64 + 8
    assert "out of memory" not in caplog.text


@pytest.mark.parametrize(("layers", "algorithm"), [(4, "NGRAM"), (12, "EAGLE")])
def test_a_cpus_draft_may_take_half_of_the_machines_share(tmp_path, monkeypatch, layers, algorithm):
    """Where the plan saw room for everything, and too little is free after loading."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    train_head(
        model := write_model(tmp_path / "model", num_hidden_layers=layers), tmp_path / "head"
    )
    target = load_model_config(str(model))
    roomy = Memory(1 << 30, 1 << 30, Cpu.kv_share, is_gpu=False, backend="cpu")
    monkeypatch.setattr(Cpu, "free_memory", lambda _: 1 << 19)

    def launch(algorithm):
        few = {"max_running_requests": 2}  # or the logit correction takes a third of the memory
        args = ServerArgs(
            model_path=target.name, speculative_algorithm=algorithm, device="cpu", **few
        )
        config = WorkerConfig(args, target, None)
        return Worker(config, chooser=DraftChooser(config, roomy)).info

    plain, auto = launch(None), launch("auto")
    assert auto.resolved_args["speculative_algorithm"] == algorithm
    assert auto.num_slots >= plain.num_slots < plain.context_length


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
