"""The target's part of a round: one pass over all trees and prompt chunks, and a draw at each node.

On a GPU that is one graph.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from srt.managers.worker.pass_sizes import PassSize, pass_sizes
from srt.managers.worker.requests import Job, Round
from srt.model_executor.batch import Rows, StateUse, assemble, lay_out, with_states
from srt.model_executor.round_graphs import Example, RoundGraphs
from srt.model_executor.runner import ModelRunner
from srt.model_executor.staging import Array, indices
from srt.models.interface import Batch, ModelOutput
from srt.sampling.sampler import Draws, Sampler
from srt.speculative.planner.cost import Pass, Timing
from srt.speculative.rehearsal import even_shares, made_up_jobs, made_up_states, made_up_trees
from srt.speculative.tree import Tree, node_rows
from srt.speculative.verifier import Drafts, Verified


class Observer(Protocol):
    def observe(self, batch: Batch, output: ModelOutput) -> None:
        """Note a pass of the target, padding and all. It is captured along with the pass."""


class _Trees(NamedTuple):
    indices: Tensor  # as in Tree
    slots: Array  # as in Drafts
    places: Array  # [2, draws]: each one's tree and column. Any root will do for a lone one


class _Inputs(NamedTuple):
    rows: Rows
    trees: _Trees | None
    draws: Draws | None
    num_draws: int  # the leading outputs; in a graph, all of them


class TargetPass:
    def __init__(
        self,
        target: ModelRunner,
        sampler: Sampler,
        observers: list[Observer],
        on_observer_error: Callable[[Exception], None],
        clock: Callable[[], float],
    ) -> None:
        self.observers, self._clock = observers, clock
        self.observing_seconds = 0.0  # the host's, in the last pass
        self.graphs = RoundGraphs("verifying", self._run_on_device, target.device, target.backend)
        self._target, self._sampler, self._on_observer_error = target, sampler, on_observer_error
        self._is_capturing = False

    def run(
        self, round: Round, drafts: Drafts | None, uses: Sequence[StateUse]
    ) -> tuple[Verified, Tensor | None]:
        """And the logits of the jobs' `scored_ids`, if they have any."""
        self.observing_seconds = 0  # a graph's replay takes none
        sizes = [1 + count for count in drafts.counts] if drafts else []
        sizes += [1] * (len(round.answering) - len(sizes))
        size, inputs, trunks = _prepare(round.jobs, sizes, drafts, uses)
        logits, nodes = self.graphs.run(size, inputs, trunks)
        draws, outputs = inputs.num_draws, len(inputs.rows.output_rows)
        verified = Verified(sizes, logits[:draws], round.readback.add(nodes))
        return verified, logits[draws:outputs] if outputs > draws else None

    def capture(self, max_nodes: int, clock: Callable[[], float]) -> list[Timing]:
        """For trees of up to `max_nodes`, the root included."""
        if not (limits := self._target.begin_round_graphs()):
            return []
        # Passes were timed from the smallest up, and left pieces too small for these graphs.
        self._target.backend.device_graphs.begin_new_pool()
        self._is_capturing = True
        sizes = pass_sizes(self._target, limits, max_nodes)
        seconds = self.graphs.capture(sizes, self._example, limits.max_keys, clock)
        self._is_capturing = False
        return [Timing([Pass(it.rows, it.requests, it.requests)], seconds[it]) for it in seconds]

    def _run_on_device(self, size: PassSize, inputs: _Inputs, trunks: Tensor) -> list[Tensor]:
        """The logits, and `Verified.nodes`."""
        trees, ops = inputs.trees, self._target.ops
        nodes = node_rows(ops, trees.indices, size.depth, trees.slots) if trees else None
        output = self._target.forward(
            batch := assemble(inputs.rows, trunks, size.rows_a_request, nodes)
        )
        started = self._clock()
        for observer in self.observers:
            try:
                observer.observe(batch, output)
            except Exception as error:  # only drafters depend on what it keeps
                if self._is_capturing:
                    raise
                self._on_observer_error(error)
        self.observing_seconds = self._clock() - started

        table = torch.zeros(5, inputs.num_draws, dtype=torch.int64, device=trunks.device)
        if trees:
            table[:4] = trees.indices[:, trees.places[0], trees.places[1]]
        if inputs.num_draws:
            logits, depths = output.logits[: inputs.num_draws], table[2] if trees else None
            table[4] = self._sampler.draw_staged(logits, inputs.draws, depths)
        return [output.logits, table]

    def _example(self, size: PassSize) -> Example[_Inputs]:
        target, sizes = self._target, even_shares(size.rows, size.requests)
        counts, vocab_size = [rows - 1 for rows in sizes], target.config.vocab_size
        jobs, drafts = made_up_jobs([1] * size.requests, counts, vocab_size), None
        if size.depth:
            trees = made_up_trees(size.requests, size.rows_a_request, vocab_size)
            slots = [[*it.spare_slots, *[0] * size.depth][: size.depth] for it in jobs]
            drafts = Drafts(Tree.upload(target.device, trees), counts, indices(slots))
        uses = made_up_states(sizes) if target.states.num_states else ()
        return Example(*_prepare(jobs, sizes, drafts, uses)[1:])


def _prepare(
    jobs: Sequence[Job], sizes: Sequence[int], drafts: Drafts | None, uses: Sequence[StateUse]
) -> tuple[PassSize, _Inputs, np.ndarray]:
    """sizes: the roots and drafts of the leading jobs, which answer"""
    segments = [job.segment() for job in jobs]
    rows, trunks, max_rows = lay_out(
        with_states(segments, uses) if uses else segments, drafts.counts if drafts else ()
    )
    if any(job.scored_ids for job in jobs):  # their logits go last
        drawn = [*sizes, *[0] * (len(jobs) - len(sizes))]
        runs = [(len(job.scored_ids), own) for job, own in zip(jobs, drawn, strict=True)]
        is_scored = np.tile([True, False], len(jobs)).repeat(np.ravel(runs))
        rows = rows._replace(output_rows=rows.output_rows[is_scored.argsort(kind="stable")])

    trees = None
    if drafts:
        taken = np.nonzero(np.arange(drafts.tree.size) <= np.array(drafts.counts)[:, None])
        places = np.zeros((2, sum(sizes)), np.int64)
        places[:, : len(taken[0])] = taken
        trees = _Trees(drafts.tree.indices, drafts.slots, places)
    requests = [job.request for job in jobs[: len(sizes)]]
    draws = Draws.of([it.sampling for it in requests], [it.answer_length for it in requests], sizes)
    size = PassSize(len(rows.slots), max_rows, len(jobs), drafts.tree.max_depth if drafts else 0)
    return size, _Inputs(rows, trees, draws, sum(sizes)), trunks
