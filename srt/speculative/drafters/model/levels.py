"""A draft's passes after its first. Each is over `topk` leaves of every request."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from srt.backends.growth_ops import CarriedFeatures, Leaves, RecordedLevel
from srt.backends.layout import StateLayout
from srt.backends.tree_ops import tape_branch_width
from srt.model_executor.runner import ModelRunner
from srt.model_executor.staging import Array
from srt.models.heads.base import Head
from srt.models.interface import Batch, ModelOutput
from srt.speculative.tree import TreeShape


class LevelInputs(NamedTuple):
    slots: Array  # [requests, (steps - 1) * topk]
    root_positions: Array  # [requests * topk], like the next two
    root_text_positions: Array | None
    is_real: Array  # 1, and 0 for padding
    row_starts: Array
    states: tuple[Array, ...] | None  # slots, lengths, and input rows in the form of `slots`


class LevelPasses:
    """Of one round, for `grow_trees`."""

    def __init__(
        self,
        runner: ModelRunner,
        given: LevelInputs,
        shape: TreeShape,
        roots: Batch,
        output: ModelOutput,
        root_rows: Tensor,
    ) -> None:
        """roots, output: of the first pass, which has each request's root at `root_rows`"""
        self._runner, self._given, self._shape, self._roots = runner, given, shape, roots
        self._head = head = runner.model if isinstance(runner.model, Head) else None
        self._advance = 0 if head and not head.has_kv else 1  # in position, with each depth
        self._rows = torch.arange(len(given.is_real), device=root_rows.device)
        # Of the last pass: what it hands on, and its leaves' rows [requests, leaves].
        self._features, self._leaf_rows = output.features[:1], root_rows

    def run(self, leaves: Leaves, depth: int) -> Tensor:
        features = None
        if self._features:
            features = self._features[0][self._leaf_rows.gather(1, leaves.parents).flatten()]
        rows = leaves.token_ids.view(-1), leaves.slots.view(-1), leaves.paths.flatten(0, 1)
        batch = self._batch(*rows, features, depth)
        output = self._runner.forward(batch)
        self._features, self._leaf_rows = output.features[:1], self._rows.view_as(leaves.slots)
        return self._head.logits(batch, output) if self._head else output.logits

    def recorded(self) -> RecordedLevel | None:
        if self._head and self._head.skips_tokens:
            return None
        if self._runner.windows and self._advance:  # each pass's slots would need translating
            return None
        zeros = torch.zeros_like(self._rows)
        paths = zeros.new_zeros(len(zeros), tape_branch_width(self._shape.steps - 1))
        features = self._features[0][zeros] if self._features else None
        if not (graph := self._runner.graph_for(self._batch(zeros, zeros, paths, features, 0))):
            return None
        inputs, layout, output = graph.inputs, graph.inputs.layout, graph.replay.result
        rising = (layout.positions, layout.text_positions) if self._advance else ()
        input_rows = carried = None
        if layout.states and self._given.states:
            input_rows = self._given.states[2], layout.states.input_rows
        if inputs.features is not None:
            of_roots = self._features[0], self._leaf_rows.flatten().contiguous()
            carried = CarriedFeatures(*of_roots, inputs.features, output.features[0])
        return RecordedLevel(
            *(graph.replay, inputs.token_ids, layout.slots, layout.branch_slots),
            positions=tuple(it for it in rising if it is not None),
            input_rows=input_rows,
            features=carried,
            logits=output.logits,
        )

    def _batch(
        self, token_ids: Tensor, slots: Tensor, paths: Tensor, features: Tensor | None, depth: int
    ) -> Batch:
        given, topk, states = self._given, self._shape.topk, None
        if given.states:
            state_slots, lengths, input_rows = given.states
            own_rows = input_rows.narrow_copy(1, max(depth - 1, 0) * topk, topk).view(-1)
            states = StateLayout(state_slots, lengths, torch.zeros_like(slots), own_rows)

        def below(roots: Tensor) -> Tensor:
            return torch.add(roots, given.is_real, alpha=depth * self._advance)

        in_texts = given.root_text_positions
        layout = replace(
            self._roots.layout,
            positions=below(given.root_positions),
            text_positions=None if in_texts is None else below(in_texts),
            slots=slots,
            branch_slots=paths,
            row_starts=given.row_starts,
            max_rows=topk,
            states=states,
        )
        return Batch(token_ids, layout, self._rows, features, variant=self._roots.variant)
