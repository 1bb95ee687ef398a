"""A sibling with another tokenizer: its labels, its score, and that it is trained as served."""

from unittest.mock import patch

import msgspec
import pytest
import torch

from srt.backends.cpu.ops import CpuOps
from srt.backends.draft_sampler import SCORE_TEMPERATURE, DraftSampler
from srt.backends.reference import Ops
from srt.managers.worker.load_translation import load_translation
from srt.models.config import load_model_config
from srt.models.heads.formats.graft import RECALL, GraftConfig
from srt.sampling.params import SamplingParams
from srt.speculative.drafters.model.draft_model import DraftModel
from srt.training import sibling_text
from srt.training import trainer as trainer_module
from srt.training.examples import Example
from srt.training.graft_trainer import GraftTrainer
from srt.training.interruption import Interruptible
from srt.training.sibling_text import Translator
from srt.training.siblings import translation_for
from srt.training.trainer import Verdicts
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args, tree_args
from support.plain_graft import PlainGraft, streams
from support.sibling_models import (
    SIBLING_PIECES,
    TARGET_PIECES,
    write_renumbered_copy,
    write_sibling,
    write_target,
)
from support.tiny_models import load_reference, write_blurred_copy

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

CHAT = "<|start|> u s e r Ċ ab g h <|end|> <|start|> a s s i s t a n t Ċ"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def sibling(tmp_path_factory):
    return write_sibling(tmp_path_factory.mktemp("sibling"))


@pytest.fixture(scope="module")
def translate(target, sibling):
    return Translator(load_translation(*map(load_model_config, map(str, (target, sibling)))))


@pytest.fixture(autouse=True)
def _in_float32(monkeypatch):
    monkeypatch.setattr(trainer_module, "compute_dtype", lambda device: torch.float32)


def ids(pieces):
    return [*map(TARGET_PIECES.index, pieces.split())]


def made_up(pieces, others="z q"):
    """The target would go on as the text does, or else with `others`."""
    token_ids = torch.tensor(ids(pieces))
    count = len(token_ids)
    next_ids = torch.tensor([[it, *ids(others)] for it in token_ids.roll(-1).tolist()])
    probs = torch.tensor([0.5, 0.25, 0.125]).expand(count, -1)
    return Example(token_ids, torch.ones(count), torch.zeros(count, 1), next_ids, probs)


def computed(reference, token_ids, layers):
    best = reference(torch.tensor([token_ids])).logits[0].softmax(1).topk(len(TARGET_PIECES))
    features = streams(reference, token_ids, layers)
    weights = torch.ones(len(token_ids))
    return Example(torch.tensor(token_ids), weights, features, best.indices, best.values)


def labels(text):
    """Each row's token, and what it is to say with what probability."""
    rows = zip(
        *(it.tolist() for it in (text.token_ids, text.next_ids, text.next_probs)), strict=True
    )
    return [
        (SIBLING_PIECES[own], [(SIBLING_PIECES[i], p) for i, p in zip(*wanted, strict=True) if p])
        for own, *wanted in rows
    ]


def trainer_of(head, target, sibling, example):
    target, sibling = map(load_model_config, map(str, (target, sibling)))
    translation = translation_for(head, sibling, target)
    return GraftTrainer(head, sibling, target, [example], torch.device("cpu"), translation)


def test_a_row_learns_the_next_piece_of_each_token_that_can_still_come(translate):
    text = translate(made_up("f cde ab k g h", others="ab cd"))
    others = [("a", 0.25), ("cd", 0.125)]
    assert labels(text)[:-1] == [
        ("f", [("cd", 0.5), *others]),
        ("cd", [("e", 0.5)]),  # the target's own "cd" would have ended here
        ("e", [("a", 0.5), *others]),
        ("a", [("bk", 0.5), ("b", 0.25)]),
        ("bk", [("gh", 0.5), *others]),
    ]
    assert text.owners.tolist() == [0, 1, 1, 2, 3, 5]
    assert text.is_whole.tolist() == [True, False, True, False, True, True]


def test_a_token_that_was_not_taken_may_be_the_start_of_a_longer_one(translate):
    """The sibling has "gh" and "mn". The text shows that its own "m" starts no "mn"."""
    text = translate(made_up("f m q z", others="g k"))
    vocabulary = text.likely_ids()
    pieces = [SIBLING_PIECES[it] for it in vocabulary]
    assert {"gh", "mn", "uv"} & set(pieces) == {"gh"}

    def chosen(count, draws, **odds):
        weights = torch.tensor([odds.get(it, 1.0) for it in SIBLING_PIECES])
        logits = SCORE_TEMPERATURE * weights.log().expand(count, -1)
        rows, everything = torch.zeros(count, dtype=int), torch.arange(len(SIBLING_PIECES))
        found = text.label_ids(rows, logits, everything, draws).tolist()
        return [" ".join(SIBLING_PIECES[it] for it in row) for row in found]

    assert chosen(1, False, gh=2, mn=9) == ["m gh k"]
    assert chosen(1, False, g=2, uv=9) == ["m g k"]
    torch.manual_seed(0)
    drawn = chosen(2000, True, gh=3)
    assert set(drawn) == {"m g k", "m gh k"}
    assert drawn.count("m gh k") == pytest.approx(1500, abs=80)


def test_a_longer_token_is_scored_and_learned_as_right(target, sibling):
    head = GraftConfig.untrained(*map(load_model_config, map(str, (target, sibling))))
    example = computed(load_reference(target), ids("f q z r s t"), head.feature_layers)
    example.next_ids[:], example.next_probs[:, 1:] = ids("g")[0], 0  # which the text never takes
    trainer, longer = trainer_of(head, target, sibling, example), SIBLING_PIECES.index("gh")
    parameters = trainer.start_from(head.untrained_tensors(trainer._config))
    normed = 1e3 * trainer._unembedding[longer].expand(2 * len(example), -1)  # so it says "gh"
    with patch.object(trainer, "_run", lambda *it: normed[: len(it[3])]):
        score = trainer.agreement(parameters, [example])
        [rows] = trainer.forward(parameters, example, exact=False)
    assert score.hits.sum() == score.tokens.sum() > 0
    assert longer in rows.vocabulary
    assert trainer._logit_gradients(example, rows, torch.ones(len(rows.logits))).abs().max() < 1e-3


def test_a_request_cuts_in_on_the_search_for_longer_tokens_and_short_gaps_add_up(
    target, sibling, translate, monkeypatch
):
    monkeypatch.setattr(sibling_text, "_BLOCK", 4)
    translation, made = load_translation(*map(load_model_config, map(str, (target, sibling)))), []
    with patch.object(sibling_text, "_start_of", wraps=sibling_text._start_of) as find:
        for _ in SIBLING_PIECES:
            find.reset_mock()
            with Interruptible(lambda: find.call_count > 4):
                made.append(Translator(translation))
            assert find.call_count <= 8
    assert torch.equal(made[0]._starts, translate._starts)


def test_the_siblings_template_is_shown_and_not_learned(translate):
    text = translate(made_up(f"{CHAT} xy z"))
    rows = labels(text)
    assert "".join(own for own, _ in rows) == "<|bos|>helloĊuĊabgh<|stop|>aĊxyz"
    learned = [wanted[0][0] for _, wanted in rows[:-1] if wanted]
    assert learned == ["a", "b", "gh", "<|stop|>", "xy", "z"]
    assert text.positions[-3:].tolist() == [20, 21, 22]  # the answer starts at the prompt's end


@pytest.mark.parametrize(
    ("wrong", "missed"),
    [(None, []), ("f", [0]), ("cd", [0]), ("e", [1]), ("gh", [3])],
)
def test_a_score_counts_each_of_the_targets_tokens_once(translate, wrong, missed):
    """The sibling takes two tokens for "cde", and one for "g" and "h"."""
    text = translate(example := made_up("f cde g h z q"))
    rows = torch.arange(len(text) - 1)
    is_right = torch.tensor([own != wrong for own, _ in labels(text)[:-1]])
    by_row = Verdicts(text.positions[rows], text.positions[rows] % 4, is_right)
    positions, depths, is_right = text.judge(example, rows, by_row, depth=4)
    assert sorted(zip(positions.tolist(), depths.tolist(), strict=True)) == [
        *((0, 0), (1, 1), (2, 2), (3, 3), (4, 0))
    ]
    assert positions[~is_right].tolist() == missed


def test_other_ids_change_neither_the_score_nor_what_is_learned(target, tmp_path):
    same = write_blurred_copy(target, tmp_path / "same", blur=0.3)
    found = []
    for sibling in (same, write_renumbered_copy(same, tmp_path / "renumbered")):
        graft = PlainGraft(target, sibling)
        example = computed(
            graft.model, ids("u s e r cde f xy q ab r s cd g h <|end|>"), graft.layers
        )
        trainer = trainer_of(graft.config, target, sibling, example)
        parameters = trainer.start_from({name: it / 5 for name, it in graft.tensors.items()})
        with patch("random.randrange", return_value=1):
            trainer.add_gradients(parameters, example, len(example))
        score = trainer.agreement(parameters, [example])
        gradients = {name: it.grad for name, it in parameters.items() if name != RECALL}
        found.append((score.hits, score.tokens, gradients))
    assert found[0][0].sum() > 0
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


def test_a_server_drafts_with_the_logits_that_are_trained(target, sibling, tmp_path):
    graft = PlainGraft(target, sibling)
    graft.config = msgspec.structs.replace(graft.config, rejection_share=0.0)
    graft.tensors[RECALL].zero_()
    exact = {"dtype": "float32", "speculative_draft_model_quantization": "unquant"}
    draft = draft_args(graft.write(tmp_path), "EAGLE") | tree_args(1, 1, 2)
    server = InProcess(target, max_total_tokens=256, **exact, **draft)
    rounds, expand, best = [], DraftModel.expand, DraftSampler.best

    def watched_expand(model, jobs, *rest):
        [job] = jobs
        [request] = server.worker._requests.values()
        rounds.append([[*request.token_ids], job.takes_only_those])
        return expand(model, jobs, *rest)

    def watched_best(sampler, logits, *rest):
        rounds[-1].append(logits[0].clone())
        return best(sampler, logits, *rest)

    with (
        patch.object(DraftModel, "expand", watched_expand),
        patch.object(DraftSampler, "best", watched_best),
        patch.object(CpuOps, "grow_trees", Ops.grow_trees),
    ):
        bias = dict.fromkeys(ids("ab cde g h"), 4.0) | dict.fromkeys(ids("<|start|> <|end|>"), -99)
        server.generate((ids(CHAT), SamplingParams(max_new_tokens=30, seed=0, logit_bias=bias)))

    last_tokens, trainer = set(), None
    for token_ids, backs_up, served in rounds[1:]:  # the first has no hindsight
        if backs_up:  # to a token that the text's next one may join
            continue
        example = computed(graft.model, token_ids, graft.layers)
        trainer = trainer or trainer_of(graft.config, target, sibling, example)
        [rows] = trainer.forward(trainer.start_from(graft.tensors), example, exact=True)
        at_root = (rows.positions == len(token_ids) - 1) & (rows.depths == 0)
        if not at_root.any():
            continue
        is_allowed = served > -1000
        pair = (it[is_allowed].log_softmax(0) for it in (served, rows.logits[at_root][0]))
        torch.testing.assert_close(*pair, atol=5e-3, rtol=0)
        last_tokens.add(TARGET_PIECES[token_ids[-1]])
    assert {"cde", "h"} <= last_tokens


def test_a_text_that_the_sibling_cannot_spell_teaches_nothing(target, sibling):
    head = GraftConfig.untrained(*map(load_model_config, map(str, (target, sibling))))
    example = computed(load_reference(target), ids("g h"), head.feature_layers)
    trainer = trainer_of(head, target, sibling, example)
    parameters = trainer.start_from(trainer.initial_tensors([example], []))
    with patch.object(trainer._translation, "pieces", return_value=["", ""]):
        trainer.add_gradients(parameters, example, 2)
        assert not trainer.agreement(parameters, [example]).tokens.any()


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
