"""A block drafter's model with its KV.

Its entry for position p is made from the target's features at p alone, and is stored at the
target's slot for p. So the radix cache shares it, any entries can be made at any time and in any
order, and those that no window reaches are never made. The root has no features yet: a block's
own KV takes the root's slot and some spare ones, and is forgotten.
"""

from collections.abc import Sequence
from math import ceil

import numpy as np
from torch import Tensor

from srt.managers.worker.requests import Job, take_spare_slots
from srt.model_executor.batch import Segment, lay_out
from srt.model_executor.round_graphs import Example
from srt.model_executor.runner import ModelRunner
from srt.model_executor.staging import indices, stage
from srt.models.heads.correction_factors import NO_FACTORS
from srt.models.heads.dflash import DFlashHead
from srt.models.weight_counts import layer_weight_count
from srt.speculative.drafters.block.growth import BlockGrowth, BlockInputs, Context
from srt.speculative.drafters.block.views import view_arrays
from srt.speculative.drafters.model.acceptance import AcceptanceModel, first_kind
from srt.speculative.drafters.model.base_model import (
    BaseDraftModel,
    Expansion,
    noise_for,
    round_size,
)
from srt.speculative.drafters.model.expansion_policy import ExpansionPolicy
from srt.speculative.drafters.model.features import FeatureStore
from srt.speculative.drafters.model.logit_correction import LogitCorrection
from srt.speculative.drafters.model.sizes import DraftSize
from srt.speculative.drafters.model.vocabulary import Columns, MappedColumns
from srt.speculative.planner.cost import Pass
from srt.speculative.rehearsal import even_shares, made_up_jobs, made_up_trees
from srt.speculative.tree import HostTree, Tree, TreeArrays, TreeShape

TOPK = 8  # under the planner. A wider search costs no pass
DEPTH_CLASSES = 4  # a later row knows less, so drafts are calibrated by their depth too

_CATCH_UP_ROWS = 512  # at once


class BlockModel(BaseDraftModel[BlockInputs]):
    def __init__(self, runner: ModelRunner, features: FeatureStore, max_requests: int) -> None:
        head, config = runner.model, runner.config
        assert isinstance(head, DFlashHead)
        self.head, self._format = head, head.format
        columns = Columns(head.format.draft_vocab_size)
        if head.token_map is not None:
            columns = MappedColumns(head.token_map, config.vocab_size)
        correction = LogitCorrection(runner.device, runner.ops, max_requests, columns, NO_FACTORS)
        self._growth = BlockGrowth(runner, head, features, correction)
        self.topk = min(TOPK, columns.width)
        self.trained_steps = head.format.block_size - head.format.first_scoring_row

        windows = [it.window or np.inf for it in config.attentions]
        self._reach = max(windows) - 1  # the positions before a root that any layer sees
        stored = sum(3 * it.num_kv_heads * it.head_size for it in config.attentions)
        projected = len(head.format.feature_layers) * config.hidden_size
        a_block_row = layer_weight_count(config) / config.hidden_size + columns.width
        self.context_share = (stored + projected) / a_block_row  # of its cost, to store a token
        super().__init__(runner, correction)

    def block_rows(self, steps: int) -> int:
        return self._format.first_scoring_row + steps

    def pass_rows(self, size: DraftSize) -> int:
        """Of a pass that multiplies as much as the blocks and their context."""
        return size.requests * size.rows_a_request + round(size.rows * self.context_share)

    def missing(self, job: Job, end: int) -> np.ndarray:
        """The positions before `end` that a block there would see, and that have no entry."""
        first = int(max(end - self._reach, 0))
        positions: np.ndarray = first + np.flatnonzero(~self._is_current[job.trunk[first:end]])
        return positions

    def prefill(self, jobs: Sequence[Job]) -> None:
        if jobs:
            self._store(self._claim(jobs, leave=0))

    def expand(
        self,
        jobs: Sequence[Job],
        shape: TreeShape,
        policy: ExpansionPolicy,
        joined: Sequence[HostTree],
    ) -> Expansion:
        """One pass, over blocks with `shape.steps` drafts."""
        count, joined = len(jobs), joined or [HostTree.root()] * len(jobs)
        context, rows = self._claim(jobs, leave=1), self.block_rows(shape.steps)
        # A graph has room for all that the last blocks can have brought.
        if len(context.slots) > (
            count * (shape.steps + 1) if self.graphs.sizes else _CATCH_UP_ROWS
        ):
            self._store(context)
            context = Context(*(it[:0] for it in context))
        size = round_size(jobs, shape, policy, joined, rows=len(context.slots), rows_a_request=rows)
        padded = self._with_padding_requests(size)
        inputs, trunks = self._inputs(padded, jobs, context, policy, joined)
        nodes, probs, candidates = self.graphs.run(size, inputs, trunks)
        self.passes.append(Pass(self.pass_rows(size), len(trunks), count))
        min_drafts = [max(shape.candidates, len(tree) - 1) for tree in joined]
        depth = max(shape.steps, size.joined_depth)
        tree = Tree(nodes[:, :count], probs[:count], depth, min_drafts)
        return Expansion(tree.leading(shape.nodes), candidates)

    def new_acceptance(self) -> AcceptanceModel:
        return AcceptanceModel((self.topk,), self.trained_steps, DEPTH_CLASSES)

    def _claim(self, jobs: Sequence[Job], leave: int) -> Context:
        """What is missing before the trunks' last `leave` positions. It has to be stored next."""
        positions, slots = [], []
        for job in jobs:  # in turn, since they may share a prefix
            positions.append(self.missing(job, len(job.trunk) - leave))
            slots.append(job.trunk[positions[-1]])
            self._is_current[slots[-1]] = True
        return Context(indices(np.concatenate(positions)), indices(np.concatenate(slots)))

    def _store(self, context: Context) -> None:
        for start in range(0, len(context.slots), _CATCH_UP_ROWS):
            part = Context(*(it[start : start + _CATCH_UP_ROWS] for it in context))
            self.passes.append(Pass(ceil(len(part.slots) * self.context_share), 0))
            self._growth.store(stage(self.device, part))

    def _inputs(
        self,
        size: DraftSize,
        jobs: Sequence[Job],
        context: Context,
        policy: ExpansionPolicy,
        joined: Sequence[HostTree],
    ) -> tuple[BlockInputs, np.ndarray]:
        rows = self.block_rows(size.steps)
        masks, spare = [self._format.mask_token_id] * (rows - 1), take_spare_slots(jobs, rows - 1)
        segments = [
            Segment(np.append(job.trunk, own), [job.request.token_ids[-1], *masks], size.steps)
            for job, own in zip(jobs, spare, strict=True)
        ]
        blocks, trunks, _ = lay_out(segments)
        inputs = BlockInputs(
            context,
            blocks,
            tuple(
                view_arrays(it, [own.trunk for own in segments], rows) for it in self.head.sights
            ),
            indices([first_kind(depth, DEPTH_CLASSES) for depth in range(1, 1 + size.steps)]),
            policy.probs,
            noise_for(jobs, size.steps) if size.is_sampled else None,
            TreeArrays.of(joined),
            # It starts from no correction, and a fixed tree learns nothing.
            self._correction.prepare(jobs, size) if size.is_calibrated else None,
        )
        return inputs, trunks

    def _grow(self, size: DraftSize, inputs: BlockInputs, trunks: Tensor) -> list[Tensor]:
        return self._growth.grow(size, inputs, trunks)

    def _has_room_for(self, size: DraftSize, max_keys: int) -> bool:
        slots = size.rows + size.requests * size.rows_a_request
        return slots <= self.runner.num_slots and size.rows < size.requests * max_keys

    def _example(self, size: DraftSize) -> Example[BlockInputs]:
        self.reset()
        count, vocab_size = size.requests, self.runner.config.vocab_size
        lengths = [1 + rows for rows in even_shares(size.rows, count)]
        jobs = made_up_jobs(lengths, [size.rows_a_request - 1] * count, vocab_size)
        context = Context(
            indices([at for length in lengths for at in range(length - 1)]),
            indices([slot for job in jobs for slot in job.token_slots[:-1]]),
        )
        policy = ExpansionPolicy()
        if size.is_calibrated:
            policy = ExpansionPolicy.calibrated([self.new_acceptance()] * count)
        joined = made_up_trees(count, size.joined_nodes, vocab_size)
        inputs, trunks = self._inputs(size, jobs, context, policy, joined)
        if inputs.correction:
            inputs = inputs._replace(correction=inputs.correction._replace(is_sample=True))
        return Example(inputs, trunks)
