"""Each kind of model drafter is corrected as a reference on transformers is, and fits factors."""

from collections import defaultdict
from unittest.mock import patch

import numpy as np
import pytest
import torch

from srt.backends.draft_sampler import SCORE_TEMPERATURE
from srt.models.heads import correction_factors, draft_vocabulary
from srt.models.heads.correction_factors import NO_FACTORS, SMALL_MODEL_FACTORS, CorrectionFactors
from srt.speculative.drafters.model import drafter
from srt.speculative.drafters.model.correction_fit import CorrectionEvidence, CorrectionFit, Samples
from support.as_on_a_gpu import BACKEND, act_as_a_gpu
from support.assistant_reference import ReferenceAssistant, write_assistant
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args, tree_args
from support.mtp_reference import ReferenceHead, write_mtp_target
from support.plain_eagle import PlainHead
from support.tiny_models import GEMMA4, load_reference, write_blurred_copy, write_model
from support.watched_head import WatchedHead, request

register_cpu_ci(est_time=6, suite="base-a-test-cpu")

SMALL = {"vocab_size": 24, "eos_token_id": None}
PROMPTS = [3, 9, 4, 12, 7, 7, 15], [5, 2, 8]
_DRAWN = np.random.default_rng(0).normal(0, 0.2, (9, 2)).tolist()
FACTORS = CorrectionFactors(_DRAWN[:4], _DRAWN[4:], 0.7)


# Each gives a target, a draft's flags, its logits after a text and a path, and any token map.
def standalone(folder, monkeypatch=None):
    target = write_model(folder / "target", **SMALL)
    model = load_reference(draft := write_blurred_copy(target, folder / "draft"))
    return (
        target,
        draft_args(draft),
        lambda *it: model(torch.tensor([[*it[0], *it[1]]])).logits[0, -1],
    )


def reduced_eagle3(folder, monkeypatch):
    target = write_model(folder / "target", **SMALL)
    head = PlainHead(target, vocabulary=range(2, 24, 2), feature_layers=(0, 1, 1))
    return target, draft_args(head.write(folder), "EAGLE"), head.guesses, head.token_ids


def focused_mtp(folder, monkeypatch):
    """Its logits are for the first ids, the last, and then the one block that the texts use."""
    for name, value in {"_FIRST_IDS": 4, "_LAST_IDS": 4, "_BLOCK": 12}.items():
        monkeypatch.setattr(draft_vocabulary, name, value)
    monkeypatch.setattr(draft_vocabulary.DraftVocabulary, "blocks_for", lambda it, _: it.blocks[:1])
    target = write_mtp_target(folder, **SMALL)
    guesses, token_ids = ReferenceHead(target).guesses, torch.tensor([*range(16), *range(20, 24)])
    flags = draft_args(target, "EAGLE") | {"attention_backend": "torch_native"}  # for small blocks
    return target, flags, lambda *it: guesses(*it)[token_ids], token_ids


def clustered_assistant(folder, monkeypatch):
    clusters = {
        "use_ordered_embeddings": True,
        "num_centroids": 4,
        "centroid_intermediate_top_k": 3,
    }
    target = write_model(folder / "target", **GEMMA4 | SMALL)
    draft = write_assistant(folder / "assistant", GEMMA4 | SMALL, **clusters)
    reference = ReferenceAssistant(target, draft)

    def guesses(text, path):
        logits = reference.guesses(text, path)
        return logits.where(logits > logits.min(), -torch.inf)  # its stand-in for those not scored

    return target, draft_args(draft, "EAGLE"), guesses


class Expected:
    """One request's corrected logits, round by round."""

    def __init__(self, target, guesses, token_ids):
        self._target, self.guesses, self.token_ids = load_reference(target), guesses, token_ids
        self._remembered, self.revisions = 0, {}

    def target(self, text):
        return self._target(torch.tensor([text])).logits[0, -1]

    def begin(self, text, has_last_logits):
        self.text, self._last = text, torch.zeros(2, len(self.token_ids))
        if has_last_logits:
            target = self.target(text[:-1])[self.token_ids].log_softmax(0)
            own = self.guesses(text[:-1], ()).log_softmax(0)
            self._last = torch.stack([target, own.where(own.isfinite(), target)])
        probs = self._last.softmax(1)
        self._remembered = 0.8 * self._remembered + probs
        logs = [(it + floor).log() for it in (probs, self._remembered) for floor in (1e-2, 1e-4)]
        terms = torch.stack([self._last, *logs])
        self._recalled = (torch.tensor(FACTORS.recall)[:, :, None] * terms).sum((0, 1))

    def logits(self, path):
        hindsight = torch.tensor(FACTORS.hindsight[len(path)]) @ self._last
        revision = self.revisions.get([*self.text, *path][-1], 0)
        return self.guesses(self.text, path) + hindsight + self._recalled + revision

    def end(self, rejected, expanded):
        changes = defaultdict(list)
        for path in rejected:
            change = lifts(self.target([*self.text, *path]))[self.token_ids]
            if alike := [it for it in expanded if len(it) == len(path) and it[-1] == path[-1]]:
                change -= lifts(self.guesses(self.text, alike[0]))
            changes[path[-1]].append(FACTORS.rejection_share * change)
        self.revisions = {token: sum(each) / len(each) for token, each in changes.items()}


def lifts(logits):
    probs = logits.softmax(0)
    return (1 + 100 * probs).log() * (probs >= probs.topk(8).values[-1])


def serve(target, flags, **settings):
    server = WatchedHead(target, None, shape=(3, 2, 5), **flags | settings)
    return server, server.worker.step_runner.speculation.drafters[0].model


def fitting(model, factors):
    """As under a planned tree, but with factors that stay. Gives the fit's samples."""
    samples, fit = [], model._correction.fit
    model._constant_factors, fit.learn = lambda _: None, samples.append
    fit._best = np.array([1, *factors.flat()])
    return samples


@pytest.mark.parametrize("kind", [standalone, reduced_eagle3, focused_mtp, clustered_assistant])
@torch.no_grad()
def test_each_node_and_each_sample_is_as_the_reference_has_it(kind, tmp_path, monkeypatch):
    target, flags, guesses, *mapped = kind(tmp_path, monkeypatch)
    token_ids = mapped[0] if mapped else torch.arange(SMALL["vocab_size"])
    server, model = serve(target, flags, max_running_requests=2)
    samples = fitting(model, FACTORS)
    server.generate(request(PROMPTS[0], 4), request(PROMPTS[1], 6))

    by_prompt, revised = {it[0]: Expected(target, guesses, token_ids) for it in PROMPTS}, 0
    for number, (proposal, sample) in enumerate(zip(server.proposals, samples, strict=True)):
        sampled = zip(sample.terms(), sample.wanted, strict=True)
        for index, text in enumerate(proposal.token_ids):
            expected = by_prompt[text[0]]
            # Until its first drafts, a head has not said which tokens it scores.
            expected.begin(text, has_last_logits=bool(number or not mapped))
            paths, expanded = proposal.paths(index), proposal.expanded(index)
            drafted = dict(zip(paths, proposal.tree.probs[index].tolist(), strict=True))
            for parent in expanded:
                revised += [*text, *parent][-1] in expected.revisions
                best = (expected.logits(parent) / SCORE_TEMPERATURE).softmax(0).topk(2)
                for prob, token in zip(best.values, token_ids[best.indices].tolist(), strict=True):
                    wanted = drafted[parent] * float(prob)
                    assert drafted[*parent, token] == pytest.approx(wanted, rel=2e-3)

            new = tuple(proposal.outcomes[index].token_ids)
            for path in (new[:depth] for depth in range(len(new))):
                if (
                    path in expanded
                    and [it[-1:] for it in expanded if len(it) == len(path)].count(path[-1:]) == 1
                ):
                    check_sample(expected, path, *next(sampled))
            expected.end(proposal.rejected(index), expanded)
        assert next(sampled, None) is None
    assert revised


def check_sample(expected, path, terms, wanted):
    candidates = expected.guesses(expected.text, path).topk(8).indices
    corrected = torch.tensor(terms @ [1, *FACTORS.flat()]).log_softmax(0)
    assert corrected == pytest.approx(expected.logits(path)[candidates].log_softmax(0), abs=2e-3)
    target = expected.target([*expected.text, *path]) / SCORE_TEMPERATURE
    probs = target.where(target >= target.topk(8).values[-1], -torch.inf).softmax(0)
    assert wanted == pytest.approx(probs[expected.token_ids[candidates]].numpy(), abs=1e-3)


def test_a_batch_that_is_too_large_goes_without(tmp_path, monkeypatch):
    monkeypatch.setattr(correction_factors, "_MAX_LOGITS", 3 * SMALL["vocab_size"])
    server, model = serve(*standalone(tmp_path)[:2])
    with patch.object(model._correction, "begin", wraps=model._correction.begin) as begin:
        server.generate(*(request([token], 3 * token) for token in (1, 2, 3)))
    sizes = [len(it.token_ids) for it in server.proposals]
    assert [len(it.args[1]) for it in begin.call_args_list] == [it for it in sizes if it < 3]
    assert {2, 3} <= set(sizes)
    assert not server.worker.step_runner.faults.is_off

    kept = model._correction.hindsight
    held = kept._last_logits.nbytes + kept._remembered.nbytes
    assert held <= correction_factors.correction_bytes(48, SMALL["vocab_size"]) < 2 * held


def test_a_batch_goes_without_in_the_graph_of_one_that_is_too_large(tmp_path, monkeypatch):
    act_as_a_gpu(monkeypatch)
    monkeypatch.setattr(correction_factors, "_MAX_LOGITS", 2 * SMALL["vocab_size"])
    sizes = drafter.fixed_sizes
    monkeypatch.setattr(drafter, "fixed_sizes", lambda *it: sizes(*it)[-3:-2])
    target, flags, _ = standalone(tmp_path)
    flags |= tree_args(1, 2, 3) | {"attention_backend": BACKEND, "dtype": "float32"}
    server = InProcess(target, max_total_tokens=256, max_running_requests=3, **flags)
    [(size, graph)] = server.worker.step_runner.speculation.drafters[0].model.graphs._graphs.items()
    assert size.requests == 3
    with patch.object(graph.inputs, "load", wraps=graph.inputs.load) as load:
        server.generate(*map(request, PROMPTS))
    assert load.called
    assert not server.worker.step_runner.faults.is_off


def test_a_fixed_tree_learns_nothing_and_a_planned_one_does(tmp_path):
    target, flags, _ = standalone(tmp_path)
    server, model = serve(target, flags)
    server.generate(request(PROMPTS[0]))
    assert not model.learned.tokens
    assert model._constant_factors(is_calibrated=False) is SMALL_MODEL_FACTORS
    assert model._constant_factors(is_calibrated=True) is None


def made_up_samples(rng, factors, nodes=4):
    """Of a target whose logits are the draft's under these factors."""
    logits, changes = 2 * rng.normal(size=(2, nodes, 8))
    samples = Samples(
        rng.integers(6, size=nodes), logits, rng.normal(size=(nodes, 8, 10)), changes, 0
    )
    weights = np.exp(samples.terms() @ [1, *factors.flat()])
    return samples._replace(wanted=weights / weights.sum(1, keepdims=True))


def distinct(factors):
    """The first recall term is the logits, which the factors for each depth weigh as well."""
    return np.append(np.reshape(factors[:8], (4, 2)) + factors[8:10], factors[10:])


@pytest.mark.parametrize(
    ("prior", "truth"), [(NO_FACTORS, FACTORS), (SMALL_MODEL_FACTORS, NO_FACTORS)]
)
def test_the_fit_finds_the_factors_whatever_its_prior(prior, truth):
    rng, fit = np.random.default_rng(1), CorrectionFit(prior)
    assert fit.factors == pytest.approx(prior.flat())
    for _ in range(500):
        fit.learn(made_up_samples(rng, truth, nodes=32))
    assert distinct(fit.factors) == pytest.approx(distinct(truth.flat()), abs=0.07)
    assert sum(fit.wants_samples() for _ in range(32)) == 2

    relaunched = CorrectionFit(prior)
    relaunched.restore(fit.evidence)
    assert (relaunched.factors == fit.factors).all()


def test_numbers_that_are_no_evidence_change_nothing():
    fit, empty = CorrectionFit(SMALL_MODEL_FACTORS), CorrectionEvidence()
    samples = made_up_samples(np.random.default_rng(2), FACTORS)
    fit.learn(samples._replace(logits=samples.logits * np.nan))
    for bad in (
        empty._replace(pull=np.zeros(3)),
        empty._replace(pull=empty.pull + np.inf),
        empty._replace(curvature=empty.curvature - 1e6),
    ):
        with pytest.raises(ValueError, match=r"evidence|positive definite"):
            fit.restore(bad)
    assert fit.factors == pytest.approx(SMALL_MODEL_FACTORS.flat())


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
