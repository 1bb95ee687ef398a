"""Builds the worker with one choice of drafter after another. The target is loaded only once."""

import gc
from collections.abc import Callable
from dataclasses import replace

from srt.managers.messages import WorkerConfig
from srt.managers.worker.build import Built, WorkerBuilder
from srt.managers.worker.draft_chooser import DraftChooser, Floor
from srt.speculative.drafters.model.auto import describe_fault


def build_with_fall_backs(
    build: Callable[[WorkerBuilder, WorkerConfig, Floor | None], Built],
    builder: WorkerBuilder,
    chooser: DraftChooser,
    backend_name: str,
) -> Built:
    headway, target = builder.headway, chooser.config.target
    while True:
        try:
            sized = replace(builder, sized_as_plain=chooser.sized_as_plain)
            built = build(sized, chooser.config, chooser.floor)
        except Exception as error:
            if headway.is_stuck or not chooser.can_fall_back:
                raise
            fault = describe_fault(error)
        else:
            chooser.announce()
            return built
        gc.collect()  # only now does no traceback hold the draft and the pools
        builder.device.release_memory()
        if headway.model is None:  # if the fault is the target's, no other draft is worth fetching
            with builder.checked(backend_name, target, None):
                builder.load_target(target)
        # Pools that other ranks have agreed on have no room for another draft.
        chooser.fall_back(fault, may_draft=headway.pooled is None)
