"""What any drafter with a model learns from the rounds, whatever the way in which it drafts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor

from srt.managers.worker.requests import Job, Round
from srt.model_executor.readback import HostCopy
from srt.speculative.drafters.base import Drafter
from srt.speculative.drafters.model.acceptance import AcceptanceModel, Candidates
from srt.speculative.drafters.model.base_model import BaseDraftModel
from srt.speculative.drafters.model.correction_fit import CorrectionEvidence
from srt.speculative.drafters.model.watch import AcceptanceWatch
from srt.speculative.planner.cost import CostModel
from srt.speculative.planner.state import State, join_states, part_of
from srt.speculative.verifier import Outcomes

M = TypeVar("M", bound=BaseDraftModel[Any])


@dataclass
class Proposal:
    jobs: Sequence[Job]
    candidates: Tensor  # as in Expansion
    on_host: HostCopy | None = None


class BaseModelDrafter(Drafter, Generic[M]):
    def __init__(
        self, model: M, costs: CostModel | None, new_acceptance: Callable[[], AcceptanceModel]
    ) -> None:
        """Without `costs` it makes no offers, and takes its model's scores as they are."""
        model.reset()
        self.model, self.passes, self._costs = model, model.passes, costs
        self._acceptance = new_acceptance(), new_acceptance()  # greedy, sampled
        self._proposal: Proposal | None = None
        self._logits: Tensor | None = None  # the target's, from `inspect` to `observe`
        self._watch = AcceptanceWatch()

    def begin(self, round: Round) -> None:
        self.model.begin(round.jobs)

    def inspect(self, round: Round, logits: Tensor) -> None:
        self._logits = logits
        self.model.inspect(round.readback, logits)
        if proposal := self._proposal:
            proposal.on_host = round.readback.add(proposal.candidates)

    def observe(self, round: Round, outcomes: Outcomes) -> None:
        proposal, self._proposal = self._proposal, None
        # A batch that is not drafted for would copy a row of logits each, for nothing.
        may_draft = self._costs is None or bool(proposal) or len(outcomes) == 1
        logits, self._logits = self._logits, None
        self.model.observe(outcomes, logits if may_draft else None)
        if self._costs is None:
            paths = [outcome.path for outcome in outcomes.values() if len(outcome.tree) > 1]
            self._watch.note(len(paths), sum(map(len, paths)))
            return
        by_kind: tuple[list[Candidates], ...] = ([], [])
        if proposal and proposal.on_host:
            for job, own in zip(proposal.jobs, proposal.on_host().swapaxes(0, 1), strict=False):
                token_ids, parents, kinds = own.tolist()
                candidates = Candidates(token_ids, parents, kinds, outcomes[job].token_ids)
                by_kind[job.request.is_sampled].append(candidates)
        for acceptance, rounds in zip(self._acceptance, by_kind, strict=True):
            self._watch.note(len(rounds), acceptance.learn(rounds))

    def prefill(self, jobs: Sequence[Job]) -> None:
        self.model.prefill(jobs)

    def state_dict(self) -> State:
        greedy, sampled = (acceptance.state_dict() for acceptance in self._acceptance)
        correction = self.model.learned._asdict()
        return join_states({"greedy": greedy, "sampled": sampled, "correction": correction})

    def load_state_dict(self, state: State) -> None:
        for acceptance, name in zip(self._acceptance, ("greedy", "sampled"), strict=True):
            acceptance.load_state_dict(part_of(state, name))
        self.model.restore(CorrectionEvidence(**part_of(state, "correction")))

    def _trial_requests(
        self, jobs: Sequence[Job], behind: np.ndarray, acceptance: AcceptanceModel
    ) -> list[int]:
        """Those whose trials count for `acceptance`, the one that is least behind first."""
        return [i for i in behind.argsort(kind="stable") if self._of(jobs[i]) is acceptance]

    def _of(self, job: Job) -> AcceptanceModel:
        return self._acceptance[job.request.is_sampled]

    def _most_common(self, jobs: Sequence[Job]) -> AcceptanceModel:
        return self._acceptance[2 * sum(job.request.is_sampled for job in jobs) > len(jobs)]
