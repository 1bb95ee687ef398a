"""Real servers whose target is split over ranks on one machine."""

import pytest

from support.ci_register import register_cpu_ci, run_file
from support.processes import Family, assert_both_fail, listening, open_requests
from support.server import running_server
from support.split_models import one_rank_answers, prompt_logprobs, replies_of, write_target
from support.tiny_models import QWEN35_MOE, write_blurred_copy

register_cpu_ci(est_time=50, suite="base-b-test-cpu")

TREE = ("--speculative-num-steps", 3, "--speculative-eagle-topk", 2)
TREE += ("--speculative-num-draft-tokens", 6)


@pytest.mark.parametrize(
    ("size", "tied", "tree", "victim"),
    [(2, True, (), "worker"), pytest.param(4, False, TREE, "worker-2", marks=pytest.mark.slow)],
)
def test_ranks_give_one_ranks_text_and_end_together(size, tied, tree, victim, tmp_path):
    target = write_target(tmp_path / "target", tie_word_embeddings=tied)
    draft = write_blurred_copy(target, tmp_path / "draft", blur=0.02)
    flags = ("--tp", size, "--dtype", "float32", "--speculative-draft-model-path", draft, *tree)
    with running_server(
        *flags, "--speculative-draft-tensor-parallel-size", 1, model=target
    ) as server:
        replies = replies_of(server)
        assert [reply["output_ids"] for reply in replies] == one_rank_answers(target)
        if tree:  # or the planner may rightly draft nothing for so small a target
            assert all(reply["meta_info"]["spec_accept_length"] > 1.2 for reply in replies)
        longer, shorter = (prompt_logprobs(server, [*range(2, end)]) for end in (92, 42))
        assert longer[:40] == shorter  # to the last bit
        server.assert_no_slot_leaks()
        assert f"An all-reduce over {size} ranks takes" in server.log()

        family = Family(server, ["scheduler", "worker", *(f"worker-{n}" for n in range(1, size))])
        assert {address for address, _ in listening(family.parent)} == {"127.0.0.1"}
        requests = open_requests(server)
        family.children[victim].kill()
        assert_both_fail(*requests, f"The {victim} process died")
        family.assert_ends(1)


@pytest.mark.slow
def test_ranks_keep_recurrent_states_in_step(tmp_path):
    target = write_target(tmp_path / "target", **QWEN35_MOE)
    draft = write_blurred_copy(target, tmp_path / "draft", blur=0.02)
    flags = ("--tp", 2, "--dtype", "float32", "--speculative-draft-model-path", draft, *TREE)
    expected = one_rank_answers(target)
    with running_server(*flags, model=target) as server:
        for is_cached in (False, True):
            replies = replies_of(server)
            assert [reply["output_ids"] for reply in replies] == expected
            assert all(reply["meta_info"]["spec_accept_length"] > 1.2 for reply in replies)
            assert replies[-1]["meta_info"]["cached_tokens"] == (299 if is_cached else 0)
        server.assert_no_slot_leaks()


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
