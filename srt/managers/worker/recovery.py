"""Runs a step's jobs, and runs them again in smaller passes if the device is out of memory."""

import logging
import traceback
from collections.abc import Sequence

from srt.managers.worker.requests import Job
from srt.managers.worker.step import RoundResult, StepRunner
from srt.model_executor.device import is_out_of_memory

logger = logging.getLogger(__name__)


def run_within_memory(runner: StepRunner, jobs: Sequence[Job]) -> RoundResult:
    """A job that does not fit even alone and with no drafts gets no outcome.

    A pass writes only to its own slots and states, so it can be repeated. Drafts and neighbours
    change no token, so the answers stay the same.
    """
    had_drafts = any(job.spare_slots for job in jobs)
    try:
        with runner.kept_inputs.step():
            return runner.run_round(jobs)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        logger.warning("A pass for %d requests ran out of memory: %s", len(jobs), str(error))
        if runner.speculation.drafters:  # they have begun a round that will not end
            runner.switch_off(error)
        traceback.clear_frames(error.__traceback__)  # they hold its activations
    runner.target.device.release_memory()
    for job in jobs:
        job.spare_slots.clear()
        if (request := job.request).constraint:
            answer = request.token_ids[request.prompt_length :]
            request.constraint = request.constraint.rewound(answer)

    half = len(jobs) // 2
    parts = [jobs[:half], jobs[half:]] if half else [jobs] * had_drafts
    results = [run_within_memory(runner, part) for part in parts]
    return RoundResult(
        {job: outcome for result in results for job, outcome in result.outcomes.items()},
        sum(result.draft_seconds for result in results),
        sum(result.verify_seconds for result in results),
    )
