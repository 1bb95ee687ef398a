"""Batching, caching, retraction and aborts, against a worker that checks every plan."""

import random
import subprocess
import sys
from unittest.mock import Mock

import pytest

from support.ci_register import register_cpu_ci, run_file
from support.fake_worker import Rig, plain_decode
from support.toy_tokenizers import byte_level

register_cpu_ci(est_time=10, suite="base-a-test-cpu")

TOKENIZER = byte_level()


def prompt(length, seed=0):
    return list(random.Random(seed).randbytes(length))


def work(plan):
    return {a.request_id: (a.num_tokens, len(a.slots)) for a in plan.assignments}


def test_it_imports_no_tensor_library():
    code = "import sys, srt.managers.scheduler.scheduler;"
    code += "assert not {'torch', 'transformers'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_chunks_share_the_budget_and_the_step_with_decoding():
    rig = Rig(TOKENIZER, num_slots=1000, chunk=16, spare=3)
    first = rig.add(prompt(5, 1), max_new_tokens=50)
    assert work(rig.step()) == {first: (5, 5)}
    second, third = rig.add(prompt(20, 2)), rig.add(prompt(20, 3))
    assert work(rig.step()) == {first: (1, 4), second: (16, 16)}
    assert work(rig.step()) == {first: (1, 4), second: (4, 4), third: (12, 12)}
    assert work(rig.step()) == {first: (1, 4), second: (1, 4), third: (8, 8)}


def test_requests_start_in_order_as_places_come_free():
    rig = Rig(TOKENIZER, max_running_requests=2)
    ids = [rig.add(prompt(4, seed), max_new_tokens=n) for seed, n in enumerate([9, 2, 2, 2])]
    starts = [[new.request_id for new in plan.admissions] for plan in rig.run()]
    assert starts[:5] == [ids[:2], [], [ids[2]], [], [ids[3]]]


def test_a_small_request_does_not_overtake_one_that_waits_for_room():
    rig = Rig(TOKENIZER, num_slots=100)
    ids = [rig.add(prompt(n, n), max_new_tokens=5) for n in (60, 61, 2)]
    assert [new.request_id for plan in rig.run() for new in plan.admissions] == ids


def test_the_worker_holds_few_grammars_and_a_rare_one_gets_its_turn():
    rig = Rig(TOKENIZER, max_running_requests=1)
    texts = ["a", "b", "rare", *"abababab", *map(str, range(20))]
    ids = [rig.add([1], max_new_tokens=2, grammar=text) for text in texts]
    starts, held = [], []
    while plan := rig.step():
        starts += [new.request_id for new in plan.admissions]
        held.append(len(rig.worker.grammars))
    assert sorted(starts) == ids
    assert starts.index(ids[2]) <= 3
    assert (held[0], max(held), held[-1]) == (2, 2 + 8, 8)


@pytest.mark.parametrize(("disabled", "cached"), [(False, [0, 39, 25, 42]), (True, [0] * 4)])
def test_prompts_and_answers_are_reused(disabled, cached):
    rig = Rig(TOKENIZER, disable_radix_cache=disabled)
    text = prompt(40)
    next_turn = text + plain_decode(text, 3) + [0]
    for tokens, expected in zip([text, text, [*text[:25], 1, 2], next_turn], cached, strict=True):
        request = rig.add(tokens, max_new_tokens=3)
        rig.run()
        assert rig.last(request).stats.cached_tokens == expected
    assert (rig.scheduler.status().cached_slots == 0) == disabled


def test_a_prompt_is_shared_while_it_is_still_being_computed():
    rig = Rig(TOKENIZER, chunk=16)
    first, second = (rig.add(prompt(40), max_new_tokens=10) for _ in range(2))
    for _ in range(4):
        rig.step()
    assert rig.scheduler.status().used_slots == len(rig.worker.live_slots()) == 41 + 9
    rig.run()
    assert rig.last(second).stats.cached_tokens == 32
    assert rig.token_ids(first) == rig.token_ids(second)
    assert rig.scheduler.status().cached_slots == 49  # the duplicates have gone


def test_a_request_that_waits_for_room_is_tried_again_only_when_there_may_be_some():
    rig = Rig(TOKENIZER, num_slots=100, chunk=-1)
    cache = rig.scheduler._ledger.cache
    cache.acquire = Mock(wraps=cache.acquire)
    first, twin, other = (rig.add(prompt(60, seed), max_new_tokens=10) for seed in (0, 0, 1))
    plans = rig.run()
    starts = {new.request_id: step for step, plan in enumerate(plans) for new in plan.admissions}
    assert starts == {first: 0, twin: 1, other: 11}  # once the prompt is shared; once both end
    assert cache.acquire.call_count == 7


def test_spare_slots_shrink_before_anyone_is_retracted():
    rig = Rig(TOKENIZER, num_slots=100, spare=8, accept=lambda proposed: 0)
    old, new = (rig.add(prompt(10, seed), max_new_tokens=60) for seed in range(2))
    plans = rig.run()
    widths = [work(plan)[new][1] for plan in plans[1:41]]
    assert widths == [9] * 32 + [8, 7, 6, 5, 4, 3, 2, 1]
    assert plans[41].released == [new]
    assert [rig.last(request).stats.retractions for request in (old, new)] == [0, 1]
    (back,) = (admission for plan in plans[1:] for admission in plan.admissions)
    assert back.token_ids == prompt(10, 1) + plain_decode(prompt(10, 1), 41)
    assert back.prompt_length == 10
    assert rig.last(new).stats.cached_tokens == 0


def test_the_cache_gives_way_to_spare_slots():
    rig = Rig(TOKENIZER, num_slots=64, spare=8)
    rig.add(prompt(60), max_new_tokens=1)
    rig.run()
    request = rig.add(prompt(4, 1), max_new_tokens=20)
    rig.step()
    assert rig.scheduler.status().free_slots == 0
    assert work(rig.step()) == {request: (1, 9)}


@pytest.mark.parametrize(("drafts", "kept"), [(0, 50), (2, 46), (8, 34)])
def test_the_cache_loses_only_the_spare_slots_that_are_written(drafts, kept):
    rig = Rig(TOKENIZER, num_slots=65, spare=8, accept=lambda proposed: 0)
    rig.worker.propose = lambda spare: min(spare, drafts)
    rig.add(prompt(50), max_new_tokens=1)
    rig.run()
    for seed, speculation in enumerate([True, False, True], 1):
        rig.add(prompt(2, seed), max_new_tokens=4, speculation=speculation)
    assert [width for _, width in work(rig.run()[-2]).values()] == [9, 1, 9]
    again = rig.add([*prompt(50), 0], max_new_tokens=1)
    rig.run()
    assert rig.last(again).stats.cached_tokens == kept


@pytest.mark.parametrize("chunk", [64, -1])
def test_what_fits_a_small_pool_finishes_and_what_cannot_is_refused(chunk):
    rig = Rig(TOKENIZER, num_slots=256, chunk=chunk, spare=15, accept=lambda n: min(n, 2))
    sizes = [(200, 50), (200, 100), *[(10, 90)] * 6, (1, 255), (255, 1), (255, 2)]
    ids = [rig.add(prompt(n, i), max_new_tokens=new) for i, (n, new) in enumerate(sizes)]
    rig.run()
    for i, (request, (length, new)) in enumerate(zip(ids, sizes, strict=True)):
        if length + new <= 256:
            assert rig.text(request).encode() == bytes(plain_decode(prompt(length, i), new))
        else:
            assert rig.last(request).finish.reason == "error"
            assert "KV pool of 256" in rig.last(request).finish.message
    assert any(rig.last(request).stats.retractions for request in ids)


def test_impossible_requests_end_at_once():
    rig = Rig(TOKENIZER, num_slots=10_000)
    ids = [rig.add([]), rig.add([1], max_new_tokens=4096)]
    assert rig.run() == []
    empty, too_long = (rig.last(request).finish for request in ids)
    assert "no tokens" in empty.message
    assert "context length of 4096" in too_long.message


def test_a_request_for_no_tokens_warms_the_cache():
    rig = Rig(TOKENIZER)
    warming = rig.add(prompt(100, 0), max_new_tokens=0)
    rig.run()
    assert (rig.text(warming), rig.last(warming).finish.reason) == ("", "length")
    later = rig.add([*prompt(100, 0), 1], max_new_tokens=1)
    rig.run()
    assert rig.last(later).stats.cached_tokens == 100


@pytest.mark.parametrize("in_flight", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 2, 5], ids=["queued", "chunk", "last-chunk", "decoding"])
def test_aborted_requests_make_way_at_once(steps, in_flight):
    rig = Rig(TOKENIZER, num_slots=3000, chunk=16, spare=4, max_running_requests=2)
    ids = [rig.add(prompt(40, seed), max_new_tokens=2000) for seed in range(6)]
    for _ in range(steps):
        rig.step()
    streamed = [rig.token_ids(request) for request in ids]

    def abort_all_twice():
        for request in ids * 2:
            rig.scheduler.abort(request)

    rig.step(abort_all_twice) if in_flight else abort_all_twice()
    assert rig.scheduler.status().used_slots == 0
    short = rig.add(prompt(3, 9), max_new_tokens=1)
    rig.step()
    assert rig.last(short).finish.reason == "length"
    assert {rig.last(request).finish.reason for request in ids} == {"abort"}
    assert [rig.token_ids(request) for request in ids] == streamed
    rig.run()


def test_a_failed_request_leaves_its_neighbour_alone():
    rig = Rig(TOKENIZER, spare=2)
    failed, other = (rig.add(prompt(8), max_new_tokens=20) for _ in range(2))
    rig.step()
    rig.worker.failing.add(failed)
    rig.run()
    finish = rig.last(failed).finish
    assert (finish.reason, finish.message) == ("error", "the logits are not finite")
    assert rig.token_ids(other) == plain_decode(prompt(8), 20)


def test_the_chunks_of_a_failed_request_are_not_reused():
    rig = Rig(TOKENIZER, chunk=16)
    rig.add(prompt(40)[:10], max_new_tokens=1, cache_salt="other")
    rig.run()
    failed = rig.add(prompt(40))
    rig.step()
    rig.worker.failing.add(failed)
    rig.run()
    later = [rig.add(prompt(40), max_new_tokens=1, cache_salt=salt) for salt in ("", "other")]
    rig.run()
    assert [rig.last(request).stats.cached_tokens for request in later] == [0, 10]


def test_a_salt_leaves_nothing_behind_once_its_prefixes_are_evicted():
    rig = Rig(TOKENIZER, num_slots=40)
    for salt in range(100):
        rig.add(prompt(10), max_new_tokens=1, cache_salt=str(salt))
        rig.run()
    assert [*rig.scheduler._ledger.cache._roots] == ["96", "97", "98", "99"]


def test_the_audit_sees_a_slot_that_nobody_owns():
    rig = Rig(TOKENIZER)
    rig.scheduler._ledger.allocate(1)
    with pytest.raises(AssertionError):
        rig.audit()


def test_a_flush_during_a_step_also_frees_what_an_aborted_request_held():
    rig = Rig(TOKENIZER)
    request = rig.add(prompt(9), max_new_tokens=50)
    rig.step()
    rig.step(lambda: (rig.scheduler.abort(request), rig.scheduler.flush_cache()))
    status = rig.scheduler.status()
    assert (status.cached_slots, status.used_slots) == (0, 0)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
