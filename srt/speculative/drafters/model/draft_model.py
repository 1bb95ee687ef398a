"""A draft model with its KV: what it has computed, and what its next passes are to compute.

The draft's entry for position p is made from token p and the target's features at p - 1, and is
stored at the target's slot for p. Like the target's KV it serves any text that begins with tokens 0
to p, so the radix cache shares both without knowing of drafts. Features are kept by slot as well,
so the draft can catch up when it is asked to draft: after a prefill, a cache hit or a rest.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from srt.backends.layout import PADDING_SLOT
from srt.managers.worker.requests import Job, take_spare_slots
from srt.model_executor.batch import Segment, lay_out, with_states
from srt.model_executor.round_graphs import Example
from srt.model_executor.runner import ModelRunner
from srt.model_executor.staging import Array, Filled, indices, stage
from srt.models.heads.base import Focus, Head
from srt.models.heads.correction_factors import NO_FACTORS, SMALL_MODEL_FACTORS, CorrectionFactors
from srt.models.interface import Model
from srt.speculative.drafters.model.acceptance import AcceptanceModel
from srt.speculative.drafters.model.base_model import (
    BaseDraftModel,
    Expansion,
    noise_for,
    round_size,
)
from srt.speculative.drafters.model.expansion_policy import ExpansionPolicy
from srt.speculative.drafters.model.features import FeatureStore
from srt.speculative.drafters.model.growth import DraftInputs, Extension, Growth
from srt.speculative.drafters.model.levels import LevelInputs
from srt.speculative.drafters.model.logit_correction import LogitCorrection
from srt.speculative.drafters.model.sizes import DraftSize
from srt.speculative.drafters.model.states import DraftStates, Span
from srt.speculative.drafters.model.vocabulary import (
    Columns,
    FirstTokens,
    ForeignColumns,
    ForeignJob,
    ForeignVocabulary,
    MappedColumns,
)
from srt.speculative.drafters.model.window import left_out
from srt.speculative.planner.cost import Pass
from srt.speculative.rehearsal import even_shares, made_up_jobs, made_up_trees
from srt.speculative.tree import HostTree, Tree, TreeArrays, TreeShape

_CATCH_UP_ROWS = 512  # in one pass
_MAX_HEAD_LAYERS = 8


class DraftModel(BaseDraftModel[DraftInputs]):
    def __init__(
        self,
        runner: ModelRunner,
        features: FeatureStore | None,
        max_requests: int,
        vocab_size: int,
        foreign: ForeignVocabulary | None = None,
    ) -> None:
        """`features` is for a runner whose model is a head. It has logits for `vocab_size` ids."""
        head = runner.model if isinstance(runner.model, Head) else None
        self._foreign = ForeignColumns(runner.device, foreign) if foreign else None
        # A head reads the target's features, and may well need no correction.
        self._prior = NO_FACTORS if head else SMALL_MODEL_FACTORS
        width = vocab_size + max(sum(map(len, it)) for it in (head.focuses if head else [()]))
        columns, skips_tokens = self._foreign or Columns(width), bool(head and head.skips_tokens)
        correction = LogitCorrection(
            runner.device, runner.ops, max_requests, columns, self._prior, skips_tokens
        )
        noise_ids = self._foreign.target_ids if self._foreign else None
        self._growth = Growth(runner, features, correction, noise_ids)
        self.has_kv = head is None or head.has_kv
        self._vocab_size = vocab_size
        self._recurrent: DraftStates | None = None
        self._first_position = head.first_position if head else 0
        # A head's few layers cost little at any length. A shadow is a window already.
        can_slide = self.has_kv and not (runner.config.recurrences or foreign)
        self._has_window = can_slide and runner.config.num_layers > _MAX_HEAD_LAYERS
        super().__init__(runner, correction)

    def replace_model(self, model: Model) -> None:
        """Other weights of the same shape. Their entries are computed as they are needed.

        Graphs hold the weights' addresses. If capturing new ones is cut short, both stay as before.
        """
        old_model, old_graphs = self.runner.model, self.graphs
        self.graphs = self._new_graphs()
        self.runner.replace_model(model)
        try:
            self.capture(old_graphs.sizes, is_strict=True)
        except Exception:
            self.runner.replace_model(old_model)
            self.graphs = old_graphs
            self.reset()
            raise

    def reset(self) -> None:
        super().reset()
        if num_states := self.runner.states.num_states:
            self._recurrent = DraftStates(num_states)

    def forget(self, slots: list[int]) -> None:
        super().forget(slots)
        if self._recurrent:
            self._recurrent.forget(slots)

    def backlog(self, job: Job) -> int:
        """How many entries the job's next round must compute."""
        end = len(job.trunk)
        return end - self._first_missing(job, self._left_out(job), end)

    def num_keys(self, job: Job) -> int:
        """That the job's next round will see."""
        return len(job.trunk) - len(self._left_out(job))

    def prefill(self, jobs: Sequence[Job]) -> None:
        if not self._has_window:
            for job in jobs:
                self._catch_up(job, range(0), len(job.trunk))

    def _left_out(self, job: Job) -> range:
        return left_out(self._is_current, job.trunk) if self._has_window else range(0)

    def _first_missing(self, job: Job, unseen: range, limit: int) -> int:
        """The position, up to `limit`, from which it has to compute the trunk. That is after any
        that are unseen."""
        if not self.has_kv:
            return limit
        start = unseen.stop if unseen else self._first_position
        current = self._is_current[job.trunk[start:limit]]
        first = limit if current.all() else start + int(current.argmin())
        return self._recurrent.start(job, first) if self._recurrent else first

    def _first_span(self, job: Job, unseen: range, leave: int, is_calibrated: bool) -> Span:
        """The job's part of a round's first pass, once all but `leave` positions are caught up."""
        if unseen:
            self._catch_up(job, range(0), unseen.start)
        if (end := len(job.trunk) - leave) > 0:
            self._catch_up(job, unseen, end)
        first = self._logit_positions(job, is_calibrated)[0]
        return job, self._first_missing(job, unseen, first), len(job.trunk)

    def _catch_up(self, job: Job, unseen: range, end: int) -> None:
        """Compute the missing entries before `end`, and after any that are unseen."""
        overlap = 1 if self._recurrent else 0  # a pass leaves the state before its last token
        first = self._first_missing(job, unseen, end)
        for start in range(first, end - overlap, _CATCH_UP_ROWS - overlap):
            stop = min(start + _CATCH_UP_ROWS, end)
            extension, trunks = self._extension([(job, start, stop)], [unseen], [[]])
            self.passes.append(Pass(stop - start, len(trunks)))
            self._growth.extend(*stage(self.device, (extension, trunks)), stop - start)

    def expand(
        self,
        jobs: Sequence[Job],
        shape: TreeShape,
        policy: ExpansionPolicy,
        joined: Sequence[HostTree],
    ) -> Expansion:
        """Up to `shape.steps` passes, each expanding the likeliest leaves. The candidates are
        merged with the `joined` trees, and cut to `shape.nodes`."""
        count, joined = len(jobs), joined or [HostTree.root()] * len(jobs)
        unseen, head = [*map(self._left_out, jobs)], self._growth.head
        texts = [job.request.token_ids for job in jobs]
        focus = head.focus_for(texts, is_coarse=bool(self.graphs.sizes)) if head else ()
        for leave in (max(_CATCH_UP_ROWS // count, shape.steps + 1), shape.steps + 1):
            spans = [
                self._first_span(job, own, leave, is_calibrated=policy.probs is not None)
                for job, own in zip(jobs, unseen, strict=True)
            ]
            rows = [end - start for _, start, end in spans]
            size = round_size(
                jobs, shape, policy, joined, rows=sum(rows), rows_a_request=max(rows), focus=focus
            )
            # Where a few late jobs keep the round from its graph, they get passes of their own.
            late = sum(it > shape.steps + 1 for it in rows)
            if not self.graphs.sizes or self.graphs.find(size) or late >= shape.steps:
                break
        padded = self._with_padding_requests(size)
        inputs, trunks = self._inputs(padded, spans, unseen, policy, joined)
        nodes, probs, candidates = self.graphs.run(size, inputs, trunks)

        drafts = candidates.shape[2] - 1
        steps = 1 + (drafts - shape.topk) // shape.topk**2
        pass_rows = [size.rows, *[count * shape.topk] * (steps - 1)]
        self.passes += [Pass(each, len(trunks), count) for each in pass_rows]
        min_drafts = [max(drafts, len(tree) - 1) for tree in joined]
        tree = Tree(nodes[:, :count], probs[:count], max(steps, size.joined_depth), min_drafts)
        return Expansion(tree.leading(shape.nodes), candidates)

    @property
    def focuses(self) -> Sequence[Focus]:
        return head.focuses if (head := self._growth.head) else [()]

    def _constant_factors(self, is_calibrated: bool) -> CorrectionFactors | None:
        """None where they are fitted. A fixed tree learns nothing."""
        stored = head.correction if (head := self._growth.head) else None
        return stored or (None if is_calibrated else self._prior)

    def _logit_positions(self, job: Job, is_calibrated: bool) -> list[int]:
        """The root's. A correction also needs that of the row which predicted the last token."""
        root = len(job.trunk) - 1
        if self._constant_factors(is_calibrated) is NO_FACTORS:
            return [root]
        rows_back = job.own_row if isinstance(job, ForeignJob) else 1
        return [max(root - rows_back, self._first_position), root]

    def _grow(self, size: DraftSize, inputs: DraftInputs, trunks: Tensor) -> list[Tensor]:
        return self._growth.grow(size, inputs, trunks)

    def _inputs(
        self,
        size: DraftSize,
        spans: Sequence[Span],
        unseen: Sequence[range],
        policy: ExpansionPolicy,
        joined: Sequence[HostTree],
    ) -> tuple[DraftInputs, np.ndarray]:
        jobs, head = [job for job, _, _ in spans], self._growth.head
        positions = [self._logit_positions(job, size.is_calibrated) for job in jobs]
        roots, trunks = self._extension(spans, unseen, positions)
        correction = None
        if (factors := self._constant_factors(size.is_calibrated)) is not NO_FACTORS:
            if head:
                head.focus(size.focus)
                if head.token_map is not self._correction.columns.token_map:
                    assert head.token_map is not None
                    self._correction.reset(MappedColumns(head.token_map, head.config.vocab_size))
            correction = self._correction.prepare(jobs, size, factors)
        inputs = DraftInputs(
            roots,
            self._levels(jobs, unseen, size),
            policy,
            noise_for(jobs, size.steps) if size.is_sampled else None,
            TreeArrays.of(joined),
            correction,
            FirstTokens.of(jobs) if self._foreign else None,
        )
        return inputs, trunks

    def _extension(
        self, spans: Sequence[Span], unseen: Sequence[range], logit_positions: Sequence[list[int]]
    ) -> tuple[Extension, Array]:
        """The pass that computes the final entries of positions start to end of each job."""
        segments, earlier_slots, output_rows, first_row = [], [], [], 0
        for (job, start, end), gap, wanted in zip(spans, unseen, logit_positions, strict=True):
            token_ids = job.request.token_ids[start:end]
            trunk = job.trunk[self._first_position : end] if self.has_kv else job.trunk[: end - 1]
            if gap:
                before = job.trunk[self._first_position : gap.start]
                trunk = np.concatenate([before, job.trunk[gap.stop : end]])
            segments.append(Segment(trunk, token_ids))
            earlier_slots.append(_feature_slots(job)[start:end])
            output_rows += [first_row + position - start for position in wanted]
            first_row += end - start
            self._is_current[job.trunk[start:end]] = True
        if self._recurrent:
            segments = with_states(segments, self._recurrent.extend(spans))
        rows, trunks, _ = lay_out(segments)
        # The target may have ids that the draft lacks. Any stand-in will do for a guess.
        rows.token_ids.clip(max=self.runner.config.vocab_size - 1, out=rows.token_ids)
        rows = rows._replace(output_rows=indices(output_rows))
        in_texts = None
        if self._has_window:
            in_texts = rows.positions + np.repeat(
                [*map(len, unseen)], np.diff(rows.row_starts.values)
            )
        return Extension(rows, indices(np.concatenate(earlier_slots)), in_texts), trunks

    def _levels(self, jobs: Sequence[Job], unseen: Sequence[range], size: DraftSize) -> LevelInputs:
        count, topk, draft_slots = len(jobs), size.topk, size.shape.draft_slots
        roots = indices([len(job.trunk) - self._first_position - 1 for job in jobs]).repeat(topk)
        states = None
        if self._recurrent:
            uses = self._recurrent.branch(jobs, draft_slots)
            by_field = zip(*((it.slot, it.length, it.input_rows) for it in uses), strict=True)
            states = tuple(map(indices, by_field))
        return LevelInputs(
            slots=take_spare_slots(jobs, draft_slots),
            root_positions=roots - np.repeat([*map(len, unseen)], topk),
            root_text_positions=roots if self._has_window else None,
            is_real=np.ones_like(roots),
            row_starts=Filled(topk * np.arange(count + 1), topk * count),
            states=states,
        )

    def _has_room_for(self, size: DraftSize, max_keys: int) -> bool:
        states, drafts = self.runner.states, size.requests * size.shape.draft_slots
        if states.num_states and (
            size.requests > states.max_requests or drafts > states.max_drafts
        ):
            return False
        slots = size.rows + size.requests * self._first_position + drafts
        return slots <= self.runner.num_slots and size.rows <= size.requests * max_keys

    def _example(self, size: DraftSize) -> Example[DraftInputs]:
        self.reset()
        count, first = size.requests, self._first_position
        lengths = [first + rows for rows in even_shares(size.rows, count)]
        jobs = made_up_jobs(lengths, [size.shape.draft_slots] * count, self._vocab_size)
        policy = ExpansionPolicy()
        if size.is_calibrated:
            policy = ExpansionPolicy.calibrated([AcceptanceModel()] * count)
        joined = made_up_trees(count, size.joined_nodes, self._vocab_size)
        spans = [(job, first, len(job.trunk)) for job in jobs]
        inputs, trunks = self._inputs(size, spans, [range(0)] * count, policy, joined)
        if inputs.correction and self._constant_factors(size.is_calibrated) is None:
            inputs = inputs._replace(correction=inputs.correction._replace(is_sample=True))
        return Example(inputs, trunks)


def _feature_slots(job: Job) -> np.ndarray:
    if isinstance(job, ForeignJob) and job.feature_slots is not None:
        return job.feature_slots
    return np.append(PADDING_SLOT, job.trunk)
