"""On a GPU a round is two graphs and a few more launches, and waits for the device once.

With --device cpu this runs the Python that a GPU runs, on a stand-in for its graphs.
"""

import logging
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from msgspec.structs import replace
from torch.nn.functional import pad

from srt.backends.device_graphs import DeviceGraphs, GraphError
from srt.backends.draft_sampler import DraftSampler
from srt.managers.worker import speculation_builder
from srt.model_executor import round_graphs
from srt.model_executor.round_graphs import RoundGraphs
from srt.models.heads import draft_vocabulary
from srt.sampling.params import LogprobOptions, SamplingParams
from srt.speculative.adaptive_tree import AdaptiveTree
from srt.speculative.drafters.model import draft_model, window
from srt.speculative.drafters.model.base_drafter import BaseModelDrafter
from srt.speculative.drafters.model.correction_fit import CorrectionEvidence
from srt.speculative.origin import Origin
from srt.speculative.planner import constants
from srt.speculative.planner.cost import Measurement
from srt.speculative.planner.measure import measure
from srt.speculative.tree import ABSENT, Tree
from srt.training.interruption import Interruptible
from support.as_on_a_gpu import BACKEND, act_as_a_gpu
from support.assistant_reference import write_assistant
from support.ci_register import (
    TEST_DEVICE,
    register_cpu_ci,
    register_cuda_ci,
    register_xpu_ci,
    run_file,
)
from support.device_work import Launches, Waits
from support.dflash_heads import SECOND, write_dflash
from support.in_process import InProcess, draft_args, tree_args
from support.mtp_reference import write_mtp_target
from support.plain_eagle import PlainHead
from support.plain_graft import PlainGraft
from support.tiny_models import GEMMA4, QWEN35_MOE, write_blurred_copy, write_model

register_cpu_ci(est_time=40, suite="base-c-test-cpu")
register_xpu_ci(est_time=120, suite="stage-a-test-1-gpu-xpu")
register_cuda_ci(est_time=120, suite="base-b-test-1-gpu-small")

MAX_LAUNCHES = 20
TREE = (5, 4, 16)
GREEDY = SamplingParams(temperature=0, max_new_tokens=14, trace=True)
SAMPLED = replace(GREEDY, temperature=0.7, top_k=10, top_p=0.9, seed=3)
# With three, a batch is padded. Requests end at different times, so it also shrinks.
BATCHES = ([GREEDY], [SAMPLED], [replace(SAMPLED, seed=5, max_new_tokens=6), GREEDY, SAMPLED])
SMALL = {"vocab_size": 32, "head_dim": 64, "eos_token_id": None}  # a random head is often right
SLIDING = {
    "family": "qwen3",
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}
SLIDING |= {"use_sliding_window": True}


class Round(NamedTuple):
    waits: list
    launches: list
    replays: int


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By the kind of draft: the target, and the flags."""
    folder = tmp_path_factory.mktemp("models")
    target = write_model(folder / "target", **SMALL)
    sibling = write_blurred_copy(target, folder / "sibling")
    hybrid = write_model(folder / "hybrid", **QWEN35_MOE | SMALL)
    sliding = write_model(folder / "sliding", **SLIDING | SMALL)
    layers = {"head_dim": 64, "layer_types": SLIDING["layer_types"], "sliding_window": 7}
    blocks = write_dflash(folder / "dflash2", hybrid, layers=layers, causal=False, **SECOND)
    heads = {
        "eagle": PlainHead(target, "eagle"),
        "eagle3": PlainHead(target, "eagle3", vocabulary=range(2, 26), feature_layers=(0, 1, 1)),
        "graft": PlainGraft(target, sibling),
    }
    for name in heads:
        (folder / name).mkdir()
    return {
        **{it: (target, draft_args(heads[it].write(folder / it), "EAGLE")) for it in heads},
        "dflash2": (hybrid, draft_args(blocks, "DFLASH")),
        "assistant": (
            write_model(folder / "gemma", **(gemma := GEMMA4 | {"vocab_size": 32})),
            draft_args(write_assistant(folder / "assistant", gemma), "MTP"),
        ),
        "none": (target, {}),
        "ngram": (target, {"speculative_algorithm": "NGRAM"}),
        "standalone": (target, draft_args(sibling)),
        "deep": (target, draft_args(write_model(folder / "deep", **SMALL, num_hidden_layers=9))),
        "hybrid": (hybrid, draft_args(write_blurred_copy(hybrid, folder / "hybrid draft"))),
        "sliding": (
            sliding,
            draft_args(write_blurred_copy(sliding, folder / "sliding draft"))
            | {"chunked_prefill_size": 32},
        ),
        "mtp": (
            write_mtp_target(folder / "mtp", **SMALL | {"vocab_size": 160}),
            {"speculative_algorithm": "MTP"},
        ),
    }


@pytest.fixture
def launch(models, monkeypatch):
    act_as_a_gpu(monkeypatch)
    # A device on which drafting pays, and few sizes to capture.
    times = iter([100, 1] * 2)
    monkeypatch.setattr(
        speculation_builder,
        "measure",
        lambda _: Measurement(constants.KNOT_ROWS, [next(times)] * 8, 0, 0),
    )
    monkeypatch.setattr(speculation_builder, "perf_counter", lambda: 0)
    monkeypatch.setattr(constants, "WIDE_GRAPHS", [(1, 4), TREE[:2]])  # the first is for trials
    for name in ("_FIRST_IDS", "_LAST_IDS", "_BLOCK"):
        monkeypatch.setattr(draft_vocabulary, name, 32)
    monkeypatch.setattr(draft_vocabulary, "_FIRST_LANGUAGE_BLOCKS", 1)

    def launch(kind, shape=None, **settings):
        target, flags = models[kind]
        common = {"dtype": "float32", "max_total_tokens": 1024, "max_running_requests": 4}
        common |= {"attention_backend": BACKEND, "disable_radix_cache": True}
        return InProcess(target, **common | flags | (tree_args(*shape) if shape else {}) | settings)

    return launch


def requests(samplings):
    return [([*range(10 + i, 13 + 2 * i)], sampling) for i, sampling in enumerate(samplings)]


@contextmanager
def counted(engine):
    """Gives a list that fills with a Round for each step in which every request decodes."""
    rounds, step, run = [], engine.worker.step, round_graphs._Graph.run

    def counted_step(plan):
        waits = Waits()
        watched_run = patch.object(round_graphs._Graph, "run", autospec=True, side_effect=run)
        with watched_run as replays, Launches() as launches:
            result = waits.during(lambda: step(plan))
        if plan.assignments and not plan.admissions:
            rounds.append(Round(waits.names, [it.name for it in launches.seen], replays.call_count))
        return result

    with patch.object(engine.worker, "step", counted_step):
        yield rounds


def without_graphs(engine, batches):
    """From a fresh start, with the same plans."""
    engine.worker.step_runner._restart_speculation()
    for drafter in engine.worker.step_runner.speculation.drafters:
        if isinstance(drafter, BaseModelDrafter):
            drafter.model.restore(CorrectionEvidence())
    is_planned = isinstance(engine.worker.step_runner.speculation, AdaptiveTree)

    merged = Tree.merged

    def merge_as_if_padded(first, ops, second):  # merging rounds probabilities, which settles ties
        if second.size == 1 and is_planned:
            second = Tree(pad(second.indices, (0, 1)), pad(second.probs, (0, 1), value=ABSENT), 1)
        return merged(first, ops, second)

    with (
        patch.object(RoundGraphs, "find", return_value=None),
        patch.object(Tree, "merged", merge_as_if_padded),
    ):
        return [engine.generate(*requests(batch)) for batch in batches]


def rounds_of(batches):
    """The trees too, since a value that a draft's graph has frozen leaves the text alone."""
    return [
        (it.token_ids, [trace.tree for trace in it.traces]) for answers in batches for it in answers
    ]


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        *((kind, TREE) for kind in ("eagle3", "graft", "mtp", "hybrid")),
        *((kind, None) for kind in ("eagle3", "graft", "dflash2", "ngram", "none")),
        ("eagle", (3, 1, 4)),
        ("sliding", (2, 2, 4)),
    ],
    ids=str,
)
def test_a_round_is_lean_and_its_graphs_change_nothing(launch, monkeypatch, caplog, kind, shape):
    if kind == "eagle3":  # it would rest for longer than a graph can catch up on
        monkeypatch.setattr(constants, "EXPLORING_BUDGET", 1)
    engine = launch(
        kind, shape, max_mamba_cache_size=16 if kind in ("mtp", "hybrid", "dflash2") else None
    )
    assert "Going on without" not in caplog.text
    assert bool(engine.worker.info.num_window_slots) == (kind == "sliding")
    with counted(engine) as rounds, patch.object(RoundGraphs, "_record", None):
        answers = [engine.generate(*requests(batch)) for batch in BATCHES]

    replays = [it.replays for it in rounds]  # a planner may leave the model out of some
    assert replays.count(1 if kind in ("ngram", "none") else 2) > 5
    for waits, launches, replays in rounds:
        assert waits == ["tolist"]
        assert len(launches) + replays + len(waits) <= MAX_LAUNCHES, launches
    if kind != "none":
        assert sum(it.stats.accepted_drafts for batch in answers for it in batch)
    if kind in ("eagle3", "graft", "dflash2") and not shape:
        assert all(
            answers[0][0].stats.proposed_by_origin[it] for it in (Origin.MODEL, Origin.NGRAM)
        )
    assert rounds_of(answers) == rounds_of(without_graphs(engine, BATCHES))
    plain = [[replace(sampling, speculation=False) for sampling in BATCHES[-1]]]
    assert [it.token_ids for it in without_graphs(engine, plain)[0]] == [
        it.token_ids for it in answers[-1]
    ]


@pytest.mark.parametrize("kind", ["deep", "hybrid"])
def test_the_round_that_catches_up_with_a_prompt_has_its_graphs(launch, monkeypatch, kind):
    monkeypatch.setattr(window, "MAX_CATCH_UP", 16)
    monkeypatch.setattr(window, "MAX_WINDOW", 24)
    engine = launch(kind, (2, 2, 4), max_running_requests=1)
    with counted(engine) as rounds:
        answers = engine.generate(work := ([*range(20)] * 2, SAMPLED))
    assert {it.replays for it in rounds} == {2}
    with patch.object(RoundGraphs, "find", return_value=None):
        assert rounds_of([answers]) == rounds_of([engine.generate(work)])


@pytest.mark.skipif(TEST_DEVICE != "cpu", reason="only a CPU has tapes")
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        *((it, (4, 2, 8)) for it in ("eagle", "eagle3", "graft", "mtp", "hybrid", "sliding")),
        ("assistant", (4, 2, 8)),  # whose leaves have no KV, and stay at the root's position
        ("standalone", (18, 1, 19)),  # whose branches are wider than the narrowest tape's
    ],
)
def test_one_kernel_grows_the_trees_that_the_passes_do_one_by_one(models, kind, shape):
    target, flags = models[kind]
    flags = flags | tree_args(*shape) | {"max_total_tokens": 256, "max_running_requests": 4}
    work = requests([replace(GREEDY, max_new_tokens=24), SAMPLED])
    engines = (InProcess(target, **flags, disable_cuda_graph=it) for it in (False, True))
    taped, plain = (rounds_of([it.generate(*work)]) for it in engines)
    assert taped == plain


def test_what_no_graph_holds_runs_as_it_is(launch):
    """A batch above the largest, a long prompt beside trees, and a short one's logprobs."""
    engine = launch("graft", (2, 2, 5), cuda_graph_max_bs=2, chunked_prefill_size=16)
    scored = replace(GREEDY, logprobs=LogprobOptions(prompt_start=0))
    work = [*requests([scored]), ([*range(30)] * 2, GREEDY), *requests([SAMPLED, GREEDY])]
    with counted(engine) as rounds:
        answers = [*engine.generate(*work), *engine.generate(work[0])]
    assert {it.replays for it in rounds} >= {0, 2}
    plain = launch("none", disable_cuda_graph=True).generate(*work, work[0])
    assert [it.token_ids for it in answers] == [it.token_ids for it in plain]
    assert answers[-1].prompt_logprobs == plain[-1].prompt_logprobs != []


def test_a_failed_capture_is_reported_and_changes_no_answer(launch, caplog):
    def refuse(*_):
        raise GraphError("the driver said no")

    with patch.object(RoundGraphs, "_record", refuse):
        engine = launch("standalone", (2, 2, 5))
    warnings = [it.message for it in caplog.records if it.levelno == logging.WARNING]
    assert ["the driver said no" in it for it in warnings] == [True, True]
    [answer], [plain] = (it.generate(*requests([SAMPLED])) for it in (engine, launch("none")))
    assert answer.token_ids == plain.token_ids
    assert answer.stats.accepted_drafts


def test_a_value_that_is_frozen_in_a_graph_would_show(launch, monkeypatch):
    """It passes the comparison at launch, and leaves the text alone."""
    latest, noise_for, init = [], draft_model.noise_for, DraftSampler.__init__

    def init_with_frozen_index(sampler, ops, token_map, noise, noise_ids):
        if noise:
            noise = noise._replace(indices=torch.full_like(noise.indices, latest[-1]))
        init(sampler, ops, token_map, noise, noise_ids)

    monkeypatch.setattr(DraftSampler, "__init__", init_with_frozen_index)
    monkeypatch.setattr(
        draft_model,
        "noise_for",
        lambda jobs, steps: latest.append(len(jobs[0].trunk)) or noise_for(jobs, steps),
    )
    engine = launch("standalone", (1, 2, 3), max_running_requests=1)
    [(text, trees)] = rounds_of([engine.generate(*requests([SAMPLED]))])
    [(plain_text, plain_trees)] = rounds_of(without_graphs(engine, [[SAMPLED]]))
    assert text == plain_text
    assert trees != plain_trees


def test_the_planner_goes_by_the_times_of_the_graphs(launch, monkeypatch):
    """A model's pass alone took 100 seconds at launch, and here a whole graph takes 150."""
    replays, run = [], round_graphs._Graph.run
    monkeypatch.setattr(round_graphs._Graph, "run", lambda *it: replays.append(1) or run(*it))
    monkeypatch.setattr(speculation_builder, "perf_counter", lambda: 150 * len(replays))
    speculation = launch("ngram", max_running_requests=1).worker.step_runner.speculation
    assert speculation._costs.target(16, 0, 1) == pytest.approx(150, rel=0.05)


def test_the_graphs_that_were_only_timed_keep_no_memory(launch, monkeypatch):
    pools, begin = [], DeviceGraphs._begin
    monkeypatch.setattr(DeviceGraphs, "_begin", lambda it: pools.append(it._pool) or begin(it))
    monkeypatch.setattr(speculation_builder, "measure", measure)
    engine = launch("ngram", max_running_requests=1, speculative_num_draft_tokens=2)
    served = len(engine.worker.step_runner._pass.graphs.sizes)
    assert set(pools[:-served]).isdisjoint(pools[-served:])
    assert len(set(pools)) == 2


def test_a_head_has_no_graphs_for_more_requests_than_the_states_allow(launch):
    speculation = launch("mtp", (1, 1, 2), max_mamba_cache_size=3).worker.step_runner.speculation
    assert {size.requests for size in speculation.drafters[0].model.graphs.sizes} == {1}


def test_new_weights_get_new_graphs(launch):
    engine = launch("standalone", (3, 1, 4), max_running_requests=1)
    draft = engine.worker.step_runner.speculation.drafters[0].model
    draft.replace_model(engine.worker.target.model)
    with counted(engine) as rounds:
        [answer] = engine.generate(*requests([GREEDY]))
    assert [it.replays for it in rounds] == [2] * 4
    assert answer.stats.accepted_drafts >= 9


@pytest.mark.parametrize("operations", [0, 150, 400])
def test_a_request_that_cuts_in_on_new_weights_finds_the_old_graphs(launch, operations):
    engine = launch("standalone", (3, 1, 4), max_running_requests=1)
    draft = engine.worker.step_runner.speculation.drafters[0].model
    before, model, done = engine.generate(*requests([GREEDY])), draft.runner.model, count()
    with Interruptible(lambda: next(done) >= operations):
        draft.replace_model(engine.worker.target.model)
    assert draft.runner.model is model
    with counted(engine) as rounds:
        after = engine.generate(*requests([GREEDY]))
    assert rounds[0].replays == 2
    assert rounds_of([after]) == rounds_of([before])


def test_a_penalty_waits_once_more_for_each_token(launch):
    engine = launch("standalone", (2, 4, 8), max_running_requests=1)
    with counted(engine) as rounds:
        engine.generate(*requests([replace(GREEDY, repetition_penalty=1.3)]))
    assert rounds
    assert all(2 <= len(it.waits) <= 1 + 3 for it in rounds)


@pytest.mark.parametrize(
    "wait",
    [
        *(bool, int, float, torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.nonzero),
        lambda x: x.cpu(),
        lambda x: x.to("cpu"),
        lambda x: x.unique(),
        lambda x: x[x > 0],
        lambda x: [5, 6][x],
        lambda x: x.new_tensor([1]),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_the_counter_sees_each_kind_of_wait(wait, inference):
    with torch.inference_mode(inference):
        waits, x = Waits(), torch.ones(1, dtype=torch.int64, device=TEST_DEVICE)
        waits.during(lambda: wait(x))
    assert waits.names


@torch.inference_mode()
def test_the_counter_sees_operators_hidden_copies_and_kernels_but_no_views(launch):
    target = launch("none", disable_cuda_graph=True).worker.target
    x = torch.ones(4, 8, device=TEST_DEVICE)
    with Launches() as launches:
        x[1:].view(-1).float().flatten()
        x[:, :2].flatten()
        x[0] = x[1] + 1
        target.ops.best_token(x)
    assert [it.name for it in launches.seen if not it.is_in_kernel][:4] == [
        *("clone", "add", "copy_", "best_token")
    ]


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
