"""A deep draft reads a long prompt late, and only its two ends."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from srt.models.heads.correction_factors import NO_FACTORS
from srt.speculative.drafters.model import draft_model, window
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args, tree_args
from support.tiny_models import load_reference, write_model
from support.watched_head import WatchedHead, request, write_target

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

CATCH_UP, WINDOW = 16, 32
PROMPT = [token * 7 % 13 for token in range(60)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    draft = write_model(folder / "draft", vocab_size=16, num_hidden_layers=9)
    return write_target(folder / "target", num_hidden_layers=2), draft


@pytest.fixture(autouse=True)
def short_window(monkeypatch):
    monkeypatch.setattr(window, "MAX_CATCH_UP", CATCH_UP)
    monkeypatch.setattr(window, "MAX_WINDOW", WINDOW)
    monkeypatch.setattr(draft_model, "SMALL_MODEL_FACTORS", NO_FACTORS)


def test_its_logits_are_those_of_the_two_ends_at_their_own_positions(models):
    server = WatchedHead(*models, speculative_algorithm="STANDALONE")
    server.generate(request(PROMPT, 12))
    reference, start = load_reference(models[1]), len(PROMPT) + 1 - CATCH_UP
    assert len(server.proposals) > 2
    for proposal in server.proposals:
        found = torch.cat(proposal.logits)
        for path, logits in zip(proposal.expanded(0), found, strict=True):
            text = torch.tensor([[*proposal.token_ids[0], *path]])
            seen = torch.tensor([[*range(window.FIRST_TOKENS), *range(start, text.shape[1])]])
            mask = torch.ones_like(seen)  # or the gap would be taken for the start of another text
            expected = reference(text.gather(1, seen), mask, position_ids=seen).logits[0, -1]
            torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_a_text_that_fits_the_window_is_read_whole():
    trunk, is_current = np.arange(60), np.zeros(60, bool)
    fitting = window.FIRST_TOKENS + WINDOW
    assert not window.left_out(is_current, trunk[:fitting])
    assert window.left_out(is_current, trunk[: fitting + 1]).stop == fitting + 1 - CATCH_UP


def test_the_window_slides_and_a_tape_drafts_the_same(models):
    work = [request(PROMPT, 40, trace=True), request(PROMPT[:50], 40, trace=True), request([1, 2])]
    settings = {"max_total_tokens": 512, **draft_args(models[1]), **tree_args(3, 2, 6)}
    taped, plain = (InProcess(models[0], **settings, disable_cuda_graph=it) for it in (False, True))
    model = taped.worker.step_runner.speculation.drafters[0].model
    with patch.object(model._growth, "extend", wraps=model._growth.extend) as extend:
        found, expected = taped.generate(*work), plain.generate(*work)
    assert [[trace.tree for trace in it.traces] for it in found] == [
        [trace.tree for trace in it.traces] for it in expected
    ]
    keys = [call.args[0].rows.trunk_starts.diff().max() for call in extend.call_args_list]
    assert max(keys) == window.FIRST_TOKENS + WINDOW


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
