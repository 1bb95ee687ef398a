"""Whatever clients and drafts do, each request ends once, in turn, with the plain answer."""

import os
from collections import Counter

import pytest
from hypothesis import Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from srt.managers.scheduler.answer import Answer
from srt.managers.scheduler.scheduler import Scheduler
from srt.mem_cache import hybrid_ledger, radix_cache
from srt.mem_cache.hybrid_ledger import HybridLedger
from srt.mem_cache.radix_cache import RadixCache
from srt.mem_cache.slot_ledger import SlotLedger
from srt.mem_cache.state_cache import StateCache
from srt.mem_cache.window_cache import WindowCache
from srt.mem_cache.window_ledger import WindowLedger
from support.ci_register import register_cpu_ci, run_file
from support.simulator import STAGES, Simulator

register_cpu_ci(est_time=37, suite="base-a-test-cpu")

EXAMPLES = int(os.environ.get("ALULA_SIMULATIONS", 150))
SITUATIONS = {
    *("cache hit", "eviction", "retraction"),
    *("drafts in cached slots", "cached slots left alone", "a grammar is waited for"),
    *(f"abort {stage}" for stage in STAGES),
    *(f"end by {reason}" for reason in ("stop", "length", "abort", "error")),
}
BY_POOL = {
    None: set(),
    "states": {"checkpoint", "a state is read by two", "sharing past duplicates"},
    "windows": {
        *("a hit past the window", "a window is read by two", "sharing past duplicates"),
        *("a slot with a window is lent", "retraction for a window"),
        "a cached window slot is lent",
    },
}


@pytest.mark.parametrize("pool", BY_POOL)
def test_the_scheduler_keeps_its_promises(pool):
    seen, wanted = Counter(), SITUATIONS | BY_POOL[pool]
    for attempt in range(5):  # one run can miss the rarest situations
        simulate = seed(attempt)(lambda: Simulator(seen, pool))
        run_state_machine_as_test(simulate, settings=settings(max_examples=EXAMPLES))
        if wanted <= set(+seen):
            break
    assert set(+seen) == wanted


# Each bug is given the method that it replaces, and then that method's arguments.


def rejected_drafts_keep_their_slots(settle, ledger, lease, assigned, kept):
    settle(ledger, lease, kept, kept)


def a_tree_is_taken_for_a_chain(settle, ledger, lease, assigned, kept):
    settle(ledger, lease, assigned, assigned[: len(kept)])


def a_loan_is_taken_from_the_start_of_a_prefix(coldest, cache, count):
    return coldest(cache, count)[::-1]


def salts_share_a_tree(acquire, cache, tokens, salt):
    return acquire(cache, tokens)


def duplicates_are_not_freed(release, cache, held, tokens, slots):
    release(cache, held, tokens, slots)
    return []


def a_prefix_stays_locked(unlock, cache, end):
    if len(end.slots) != 3:
        unlock(cache, end)


def a_split_drops_its_locks(split, parent, node, length):
    upper = split(parent, node, length)
    upper.locks = 0
    return upper


def nothing_is_forgotten(forget, cache, salt):
    pass


def tokens_run_past_a_stop(extend, answer, token_ids):
    extend(answer, token_ids)
    return token_ids


def a_retracted_request_goes_last(retract, scheduler):
    retract(scheduler)
    scheduler._waiting.move_to_end(next(iter(scheduler._waiting)))


def a_queued_request_is_dropped_in_silence(abort, scheduler, request_id):
    if not scheduler._waiting.pop(request_id, None):
        abort(scheduler, request_id)


def an_abort_in_flight_is_lost(abort, scheduler, request_id):
    if request_id not in scheduler._in_flight:
        abort(scheduler, request_id)


def an_ending_is_reported_twice(end, scheduler, request, finish):
    end(scheduler, request, finish)
    if request.stats.completion_tokens:
        end(scheduler, request, finish)


BUGS = {
    rejected_drafts_keep_their_slots: (SlotLedger, "settle"),
    a_tree_is_taken_for_a_chain: (SlotLedger, "settle"),
    a_loan_is_taken_from_the_start_of_a_prefix: (RadixCache, "coldest"),
    salts_share_a_tree: (RadixCache, "acquire"),
    duplicates_are_not_freed: (RadixCache, "release"),
    a_prefix_stays_locked: (RadixCache, "_unlock"),
    a_split_drops_its_locks: (radix_cache, "_split"),
    nothing_is_forgotten: (RadixCache, "forget"),
    tokens_run_past_a_stop: (Answer, "extend"),
    a_retracted_request_goes_last: (Scheduler, "_retract_newest"),
    a_queued_request_is_dropped_in_silence: (Scheduler, "abort"),
    an_abort_in_flight_is_lost: (Scheduler, "abort"),
    an_ending_is_reported_twice: (Scheduler, "_end"),
}


def a_match_is_not_rounded_down(open_lease, ledger, token_ids, salt, checkpoints):
    lease = open_lease(ledger, token_ids, salt, checkpoints)
    held = lease.prefix
    lease.prefix, lease.slots = ledger.cache.acquire(token_ids[:-1], salt)
    lease.num_shared = len(lease.slots)
    ledger.cache.release(held, [], [])
    return lease


def a_state_is_cached_at_the_end_of_its_kv(node_at, held, length, position):
    return node_at(held, length, length if position == length - 1 else position)


def a_trimmed_leaf_keeps_its_state(init, ledger, *arguments):
    init(ledger, *arguments)
    ledger.cache.on_stranded = lambda state: None


def a_split_moves_the_state_up(split, parent, node, length):
    upper = split(parent, node, length)
    upper.state = node.state
    return upper


def a_cached_state_is_written_again(take, pool, *spared):
    for state in pool.evictable[:1]:
        pool.hold(state)
        return state
    return take(pool, *spared)


def a_state_is_updated_in_place(assign, scheduler, assignments):
    assign(scheduler, assignments)
    for work in assignments:
        work.saves[max(work.saves)] = work.state or work.saves[max(work.saves)]


def a_failed_step_is_trusted(discard, ledger, lease):
    if lease.num_shared:
        ledger.states.attach(lease.saves[max(lease.saves)], lease.prefix)
    discard(ledger, lease)


def a_failed_step_leaks_its_states(discard, ledger, lease):
    lease.saves = {}


def displaced_slots_are_not_freed(merge, cache, held, tokens, slots):
    node, _, duplicates = merge(cache, held, tokens, slots)
    return node, [], duplicates


def a_request_is_admitted_on_one_state(init, ledger, num_slots, num_states, caching):
    init(ledger, num_slots, num_states, caching)
    ledger.max_leases = num_states


STATE_BUGS = {
    a_match_is_not_rounded_down: (HybridLedger, "open"),
    a_state_is_cached_at_the_end_of_its_kv: (hybrid_ledger, "node_at"),
    a_trimmed_leaf_keeps_its_state: (HybridLedger, "__init__"),
    a_split_moves_the_state_up: (radix_cache, "_split"),
    a_cached_state_is_written_again: (StateCache, "take"),
    a_state_is_updated_in_place: (Scheduler, "_assign_states"),
    a_failed_step_is_trusted: (HybridLedger, "discard_states"),
    a_failed_step_leaks_its_states: (HybridLedger, "discard_states"),
    displaced_slots_are_not_freed: (RadixCache, "merge"),
    a_request_is_admitted_on_one_state: (HybridLedger, "__init__"),
}


def a_window_is_one_key_short(init, ledger, num_slots, num_window_slots, keys, *arguments):
    init(ledger, num_slots, num_window_slots, keys - 1, *arguments)


def a_window_never_slides(advance, ledger, lease, token_ids, is_prefill):
    if is_prefill:
        advance(ledger, lease, token_ids, is_prefill)


def an_evicted_slot_keeps_its_window(init, ledger, *arguments):
    init(ledger, *arguments)
    ledger.cache.on_evicted = lambda slots: None


def a_displaced_slot_keeps_its_window(refile, windows, displaced, successor):
    pass


def a_cached_window_is_not_held(hold, windows, slots):
    held = hold(windows, slots)
    windows._evictable |= dict.fromkeys(held)
    return held


def a_window_follows_a_chain(settle, ledger, lease, assigned, kept):
    taken = [slot for slot in assigned if slot in ledger._taken]
    in_order = [ledger._taken[slot] for slot in taken]
    ledger._taken.update(zip(dict.fromkeys(kept + taken), in_order, strict=True))
    settle(ledger, lease, assigned, kept)


WINDOW_BUGS = {
    a_window_is_one_key_short: (WindowLedger, "__init__"),
    a_window_never_slides: (WindowLedger, "advance"),
    an_evicted_slot_keeps_its_window: (WindowLedger, "__init__"),
    a_displaced_slot_keeps_its_window: (WindowCache, "refile"),
    a_cached_window_is_not_held: (WindowCache, "hold"),
    a_window_follows_a_chain: (WindowLedger, "settle"),
}
PLANTED = {None: BUGS, "states": STATE_BUGS, "windows": WINDOW_BUGS}


@pytest.mark.slow
@pytest.mark.parametrize(("pool", "bug"), [(pool, it) for pool in PLANTED for it in PLANTED[pool]])
def test_a_planted_bug_is_caught(pool, bug, monkeypatch):
    owner, name = PLANTED[pool][bug]
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: bug(sound, *arguments))
    # The examples change with the modules that are loaded, and the first that fails ends the run.
    unshrunk = settings(
        max_examples=10 * EXAMPLES, phases=[Phase.generate], report_multiple_bugs=False
    )
    with pytest.raises(AssertionError):
        run_state_machine_as_test(lambda: Simulator(pool=pool), settings=unshrunk)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
