"""What any draft model keeps beside its weights: which of its KV holds, its graphs and its logit
correction."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Generic, NamedTuple

import numpy as np
from torch import Tensor

from srt.backends.draft_sampler import Noise
from srt.managers.worker.requests import Job
from srt.model_executor.readback import Readback
from srt.model_executor.round_graphs import Example, RoundGraphs
from srt.model_executor.runner import ModelRunner
from srt.model_executor.staging import Inputs
from srt.models.heads.base import Focus
from srt.speculative.drafters.model.correction_fit import CorrectionEvidence
from srt.speculative.drafters.model.expansion_policy import ExpansionPolicy
from srt.speculative.drafters.model.logit_correction import LogitCorrection
from srt.speculative.drafters.model.sizes import DraftSize
from srt.speculative.planner.cost import Pass
from srt.speculative.tree import HostTree, Tree, TreeShape
from srt.speculative.verifier import Outcomes


class Expansion(NamedTuple):
    tree: Tree  # the likeliest nodes, in that order
    # [3, requests, size], of all that the model drafted: token ids, parents and kinds, as in
    # acceptance.py. Further requests are padding.
    candidates: Tensor


def round_size(
    jobs: Sequence[Job],
    shape: TreeShape,
    policy: ExpansionPolicy,
    joined: Sequence[HostTree],
    *,
    rows: int,
    rows_a_request: int,
    focus: Focus = (),
) -> DraftSize:
    """With no padding."""
    return DraftSize(
        *(len(jobs), rows, rows_a_request, shape.nodes),
        joined_nodes=max(map(len, joined)),
        joined_depth=max(max(tree.depths) for tree in joined),
        steps=shape.steps,
        topk=shape.topk,
        is_sampled=any(job.request.is_sampled for job in jobs),
        is_calibrated=policy.probs is not None,
        focus=focus,
    )


def noise_for(jobs: Sequence[Job], steps: int) -> Noise:
    requests = [job.request for job in jobs]
    return Noise(
        np.array([it.sampling.temperature * it.is_sampled for it in requests], np.float32),
        np.array([[it.sampling.seed] for it in requests], np.int64),
        np.add.outer([it.answer_length for it in requests], np.arange(steps)),
    )


class BaseDraftModel(ABC, Generic[Inputs]):
    def __init__(self, runner: ModelRunner, correction: LogitCorrection) -> None:
        self.runner = runner
        self.device = runner.device
        self.passes: list[Pass] = []  # of this round so far
        self.graphs = self._new_graphs()
        self._correction = correction
        self._is_current = np.zeros(runner.num_slots + 1, bool)  # the slot's draft entry is final
        self.reset()

    def reset(self) -> None:
        """Trusts none of its entries from here on."""
        self._is_current[:] = False
        self._correction.reset()

    @property
    def learned(self) -> CorrectionEvidence:
        """Of its logit correction, to be restored at another launch. It outlasts a `reset`."""
        return self._correction.fit.evidence

    def restore(self, evidence: CorrectionEvidence) -> None:
        """Raises ValueError for numbers that `learned` cannot have given."""
        self._correction.fit.restore(evidence)

    def capture(
        self,
        sizes: Sequence[DraftSize],
        clock: Callable[[], float] = perf_counter,
        is_strict: bool = False,
    ) -> dict[DraftSize, float]:
        """On a GPU, those that the pools have room for. Returns the seconds that each takes."""
        seconds = {}
        if limits := self.runner.begin_round_graphs():
            fitting = [size for size in sizes if self._has_room_for(size, limits.max_keys)]
            # A block's rows lie in its trunk, and may reach past the end of the context.
            max_keys = limits.max_keys + max((size.steps for size in fitting), default=0)
            seconds = self.graphs.capture(fitting, self._example, max_keys, clock, is_strict)
        self.reset()
        return seconds

    def begin(self, jobs: Sequence[Job]) -> None:
        """A round, in which these jobs' token slots come to hold other tokens."""
        self.forget([slot for it in jobs for slot in it.token_slots])
        self.passes.clear()

    def forget(self, slots: list[int]) -> None:
        self._is_current[slots] = False

    def inspect(self, readback: Readback, logits: Tensor) -> None:
        """Given the target's logits, before the round's wait."""
        self._correction.inspect(readback, logits)

    def observe(self, outcomes: Outcomes, logits: Tensor | None) -> None:
        """Call before any further pass. Without the round's `logits`, nothing is kept of them."""
        for job in outcomes:
            self.forget(job.spare_slots[: job.num_taken])
        if outcomes:
            self._correction.observe(outcomes, logits)

    @abstractmethod
    def prefill(self, jobs: Sequence[Job]) -> None:
        """As a Drafter's."""

    @abstractmethod
    def _grow(self, size: DraftSize, inputs: Inputs, trunks: Tensor) -> list[Tensor]:
        """The device's part of a round, as `RoundGraphs` takes it."""

    @abstractmethod
    def _has_room_for(self, size: DraftSize, max_keys: int) -> bool:
        """Whether the pools hold its example."""

    @abstractmethod
    def _example(self, size: DraftSize) -> Example[Inputs]: ...

    def _with_padding_requests(self, size: DraftSize) -> DraftSize:
        return size._replace(requests=(self.graphs.find(size) or size).requests)

    def _new_graphs(self) -> RoundGraphs[DraftSize, Inputs]:
        return RoundGraphs("drafting", self._grow, self.device, self.runner.backend)
