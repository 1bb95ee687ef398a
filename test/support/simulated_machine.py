"""Tiny models under the real planner, on a clock that each pass moves by a known cost."""

import random
from dataclasses import replace

import pytest

from srt.managers.messages import GenerateRequest
from srt.managers.worker import speculation_builder
from srt.model_executor.runner import ModelRunner
from srt.sampling.params import SamplingParams
from srt.speculative.planner import measure
from srt.speculative.planner.cost import knot_rows
from support.in_process import InProcess, draft_args
from support.tiny_models import write_blurred_copy, write_model

VOCAB_SIZE = 2000  # so that a text seldom repeats by chance
TILE_HEIGHTS = (6, 14)  # whichever kernels the real machine has


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shape = {"vocab_size": VOCAB_SIZE, "eos_token_id": None, "max_position_embeddings": 2048}
    target = write_model(folder / "target", **shape)
    return {
        "target": target,
        "good": write_blurred_copy(target, folder / "good", blur=0.04),
        "useless": write_model(folder / "useless", seed=7, **shape),
    }


class Machine:
    """A target's pass takes a second for up to `free_rows`, and a draft's a fraction of that."""

    def __init__(self, models, monkeypatch):
        self.now, self.free_rows, self.draft_share = 0.0, 12, 0.04
        self.passes = []  # (whose, rows)
        self.models, forward = models, ModelRunner.forward

        def timed_forward(runner, batch):
            whose = "target" if runner.config.folder == str(models["target"]) else "draft"
            self.passes.append((whose, rows := len(batch.token_ids)))
            self.now += max(1, rows / self.free_rows) * (
                1 if whose == "target" else self.draft_share
            )
            return forward(runner, batch)

        monkeypatch.setattr(ModelRunner, "forward", timed_forward)
        for module in (speculation_builder, measure):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)
        monkeypatch.setattr(
            measure, "knot_rows", lambda _, has_experts: knot_rows(TILE_HEIGHTS, has_experts)
        )
        monkeypatch.setattr(  # attention costs nothing here
            speculation_builder,
            "measure",
            lambda it: replace(measure.measure(it), key_share=0, score_share=0),
        )

    def start(self, draft=None, **settings):
        if draft == "ngram":
            settings["speculative_algorithm"] = "NGRAM"
        elif draft:
            settings |= draft_args(self.models[draft])
        return InProcess(
            self.models["target"], dtype="float32", **{"max_total_tokens": 8192} | settings
        )

    def run(self, engine, requests):
        """The seconds taken, and the texts."""
        self.passes, started = [], self.now
        texts = [answer.token_ids for answer in engine.generate(*requests)]
        return self.now - started, texts

    def burst(self, engine, requests, lengths):
        """The seconds taken. As over HTTP the first request comes a step early, and each answer
        ends at a length that the planner cannot foresee."""
        self.passes, started, scheduler = [], self.now, engine.scheduler
        coming = [GenerateRequest(index, *request) for index, request in enumerate(requests)]
        left = dict(enumerate(lengths))
        scheduler.add(coming.pop(0))
        while plan := scheduler.plan():
            scheduler.apply(engine.worker.step(plan))
            while coming:
                scheduler.add(coming.pop(0))
            for output in scheduler.take_outputs():
                left[output.request_id] -= len(output.token_ids)
                if left[output.request_id] <= 0:
                    scheduler.abort(output.request_id)
        return self.now - started

    def charge(self, monkeypatch, owner, name, seconds):
        """Each call of the method takes the host what `seconds` says of its arguments."""
        method = getattr(owner, name)

        def charged(*arguments, **keywords):
            self.now += seconds(*arguments)
            return method(*arguments, **keywords)

        monkeypatch.setattr(owner, name, charged)

    def rows(self, whose):
        return [rows for who, rows in self.passes if who == whose]


@pytest.fixture
def machine(models, monkeypatch):
    return Machine(models, monkeypatch)


def requests(count, answer=60, prompt=6, seed=0, **sampling):
    rng = random.Random(seed)
    return [
        (
            rng.choices(range(2, VOCAB_SIZE), k=prompt),
            SamplingParams(**{"max_new_tokens": answer, "temperature": 0, "seed": i, **sampling}),
        )
        for i in range(count)
    ]
