"""The device's part of drafting: the passes that grow a tree, and the choice of its best nodes.

On a GPU that is one graph, so all that differs from round to round comes in as tensors.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from srt.backends.draft_ops import Candidates, Followers, Leaves
from srt.backends.layout import StateLayout, TreeLayout
from srt.model_executor.batch import Rows, assemble
from srt.model_executor.runner import ModelRunner
from srt.model_executor.staging import Array
from srt.models.heads.base import Head
from srt.models.interface import Batch, ModelOutput
from srt.speculative.drafters.model.acceptance import SCORE_BOUNDS
from srt.speculative.drafters.model.expansion_policy import ExpansionPolicy
from srt.speculative.drafters.model.features import FeatureStore
from srt.speculative.drafters.model.logit_correction import CorrectionInputs, LogitCorrection
from srt.speculative.drafters.model.sampler import DraftSampler, Noise
from srt.speculative.drafters.model.sizes import DraftSize
from srt.speculative.drafters.model.vocabulary import FirstTokens
from srt.speculative.merge import merge
from srt.speculative.origin import Origin
from srt.speculative.tree import Tree, TreeArrays


class Extension(NamedTuple):
    """A pass over the trunks' last positions."""

    rows: Rows
    earlier_slots: Array  # [rows], where the features of the position before are


class Levels(NamedTuple):
    """The passes that follow it, each over `topk` leaves of every request."""

    slots: Array  # [requests, (steps - 1) * topk]
    root_positions: Array  # [requests * topk]
    is_real: Array  # [requests * topk]: 1, and 0 for padding
    row_starts: Array
    states: tuple[Array, ...] | None  # slots, lengths, and input rows in the form of `slots`


class DraftInputs(NamedTuple):
    roots: Extension
    levels: Levels
    policy: ExpansionPolicy
    noise: Noise | None
    joined: TreeArrays
    correction: CorrectionInputs | None
    first_tokens: FirstTokens | None


class Growth:
    def __init__(
        self,
        runner: ModelRunner,
        features: FeatureStore | None,
        correction: LogitCorrection,
        noise_ids: Tensor | None,
    ) -> None:
        self._runner, self._features = runner, features
        self._correction, self._noise_ids = correction, noise_ids
        self._bounds = runner.device.upload(SCORE_BOUNDS.astype(np.float32))

    @property
    def head(self) -> Head | None:
        return self._runner.model if isinstance(self._runner.model, Head) else None

    @property
    def has_kv(self) -> bool:
        return self.head is None or self.head.has_kv

    def extend(self, given: Extension, trunks: Tensor, max_rows: int) -> tuple[Batch, ModelOutput]:
        batch = assemble(given.rows, trunks, max_rows)
        if (head := self.head) and self._features:
            features = self._features.read(given.earlier_slots)
            projected = head.project(features.to(self._runner.ops.activation_dtype))
            batch = replace(batch, features=projected)
        return batch, self._runner.forward(batch)

    def grow(self, size: DraftSize, inputs: DraftInputs, trunks: Tensor) -> list[Tensor]:
        """The tensors of the merged tree's likeliest nodes, and `Expansion.candidates`."""
        (token_ids, parents, depths, bands), probs, steps = self._draft(size, inputs, trunks)
        indices = torch.stack([token_ids, parents, depths, torch.full_like(depths, Origin.MODEL)])
        own, joined = Tree(indices, probs, steps), Tree(*inputs.joined, size.joined_depth)
        best = merge(own, joined).best(size.nodes)
        return [best.indices, best.probs, torch.stack([token_ids, parents, bands])]

    def _draft(
        self, size: DraftSize, inputs: DraftInputs, trunks: Tensor
    ) -> tuple[Tensor, Tensor, int]:
        """The fields of `Candidates`, and their greatest depth."""
        count, topk, head, policy = size.requests, size.topk, self.head, inputs.policy
        if head:
            head.focus(size.focus)
        roots, output = self.extend(inputs.roots, trunks, size.rows_a_request)
        by_request = self._logits(roots, output).unflatten(0, (count, -1))
        correction = None
        if inputs.correction:
            correction = self._correction.begin(inputs.correction, by_request[:, 0])
        ops, token_map = self._runner.ops, head.token_map if head else None
        sampler = DraftSampler(ops, token_map, inputs.noise, self._noise_ids)

        shape, end = (count, 1 + size.shape.candidates), 1
        tree = Candidates(trunks.new_zeros(4, *shape), self._bounds.new_ones(shape))
        # The leaves whose children `logits` describes, each [requests, leaves] like their `rows`.
        logits, rows = by_request[:, -1].contiguous(), roots.output_rows.view(count, -1)[:, -1:]
        columns, token_ids = trunks.new_zeros(count, 1), roots.token_ids[rows]
        paths = trunks.new_zeros(count, 1, max(size.steps - 1, 1))
        level_rows = torch.arange(count * topk, device=trunks.device)
        if inputs.first_tokens:
            logits = inputs.first_tokens.restrict(logits)
        for depth in range(1, size.steps + 1):
            if correction:
                logits = correction.apply(logits, token_ids, depth)
            children = Followers(*sampler.best(logits, topk, depth))
            first, end = end, end + columns.shape[1] * topk
            ops.add_children(tree, first, columns, children, self._bounds, policy.probs)
            if depth == size.steps:
                break
            leaves = ops.choose_leaves(tree, first, topk, paths, inputs.levels.slots, depth)
            if policy.goes_on and not policy.goes_on(leaves.probs):
                break

            columns, token_ids, paths = leaves.columns, leaves.token_ids, leaves.paths
            carried = None
            if head:
                carried = head.carry(output, rows.gather(1, leaves.parents).flatten())
                rows = level_rows.view(count, topk)
            if token_map is not None:  # the target may have ids that the draft lacks
                token_ids = token_ids.clamp(max=self._runner.config.vocab_size - 1)
            layout = self._layout(roots.layout, inputs.levels, depth, leaves)
            batch = Batch(token_ids.view(-1), layout, level_rows, carried)
            output = self._runner.forward(batch)
            logits = self._logits(batch, output)
        if correction:
            correction.finish()
        return tree.indices[:, :, :end], tree.probs[:, :end], depth

    def _layout(self, roots: TreeLayout, given: Levels, depth: int, leaves: Leaves) -> TreeLayout:
        """Of the pass over the leaves at `depth`."""
        topk, slots, states = leaves.slots.shape[1], leaves.slots.view(-1), None
        if given.states:
            state_slots, lengths, input_rows = given.states
            own_rows = input_rows.narrow_copy(1, (depth - 1) * topk, topk).view(-1)
            states = StateLayout(state_slots, lengths, torch.zeros_like(slots), own_rows)
        return replace(
            roots,
            positions=torch.add(given.root_positions, given.is_real, alpha=depth * self.has_kv),
            slots=slots,
            branch_slots=leaves.paths.flatten(0, 1),
            row_starts=given.row_starts,
            max_rows=topk,
            states=states,
        )

    def _logits(self, batch: Batch, output: ModelOutput) -> Tensor:
        return head.logits(batch, output) if (head := self.head) else output.logits
