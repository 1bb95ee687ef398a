"""A worker process. Rank 0 answers each plan with a result, and other ranks follow its passes."""

import gc
import math
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec

from srt.distributed.topology import local_ranks, workers_on_node
from srt.errors import LaunchError
from srt.managers.messages import StepPlan, WorkerConfig
from srt.managers.sockets import Mailbox, worker_rank, worker_role
from srt.managers.supervision.children import run_child
from srt.managers.supervision.lifeline import Parent
from srt.managers.supervision.watchdog import Pulse
from srt.models.shard import check_divides
from srt.utils.logs import configure_logging
from srt.utils.turn_taking import Turn

if TYPE_CHECKING:
    from srt.distributed.group import Heartbeat
    from srt.distributed.ranks import Ranks
    from srt.managers.worker.draft_chooser import DraftChooser
    from srt.managers.worker.worker import Worker
    from srt.model_executor.device import Device

_LIFELESS_STEP_SECONDS = 10.0


def run(mailbox: Mailbox) -> NoReturn:
    # These take seconds, and the lifeline is watched by now.
    from srt.distributed.split_model import follow
    from srt.managers.worker.worker import Worker

    config: WorkerConfig = mailbox.receive()
    args, rank = config.args, worker_rank(mailbox.role)
    configure_logging(args.log_level)
    if rank == local_ranks(args)[0]:
        check_divides(config.target, args.tp_size)
        for other in local_ranks(args)[1:]:
            mailbox.send(worker_role(other), config)
    if rank:  # rank 0 does all the drafting
        plain = msgspec.structs.replace(args, speculative_algorithm=None)
        config = msgspec.structs.replace(config, args=plain, draft=None)

    pulse = Pulse(mailbox.folder, mailbox.role)
    if args.nnodes == 1:  # or there is no telling how long another node makes this one wait
        pulse.expect(lifeless_seconds=args.watchdog_timeout)
    device, ranks, chooser = _take_place(config, rank, mailbox.folder)
    worker = Worker(config, device, ranks, chooser=chooser)
    gc.collect()  # what is frozen is never freed
    gc.freeze()  # or a full collection walks all of torch in the middle of a step
    if rank == 0 or args.node_rank:
        mailbox.send("manager", worker.info)
    if rank == 0:
        _lead(worker, config, mailbox, pulse)
    pulse.rest()  # rank 0 waits for this one in each step, and is watched
    follow(worker.target)


def _take_place(
    config: WorkerConfig, rank: int, folder: Path
) -> tuple["Device", "Ranks", "DraftChooser"]:
    from srt.distributed.link import time_link
    from srt.distributed.ranks import ALONE, SplitRanks, open_own_device
    from srt.managers.worker.draft_chooser import DraftChooser
    from srt.managers.worker.memory_plan import Memory
    from srt.model_executor.device import set_threads

    args = config.args
    set_threads(args.threads, workers_on_node(args))
    device = open_own_device(args, rank)
    chooser = DraftChooser(config, Memory.of(device, config), rank)
    if rank == 0:
        chooser.plan.check()
    if args.tp_size == 1:
        return device, ALONE, chooser
    ranks = SplitRanks(args, config.target, rank, device, folder)
    if rank:  # after rank 0, which holds the most and so has the best advice
        chooser.plan.check()
    if args.nnodes > 1:
        heartbeat = ranks.group.open_heartbeat()
        threading.Thread(target=_exit_with_other_nodes, args=[heartbeat], daemon=True).start()
    time_link(ranks.group, args, config.target)
    return device, ranks, chooser


def _lead(worker: "Worker", config: WorkerConfig, mailbox: Mailbox, pulse: Pulse) -> NoReturn:
    timeout, device = config.args.watchdog_timeout, worker.target.device
    # An honest step may sleep while a GPU, a SYCL runtime's threads or another rank works.
    computes_here = worker.info.attention_backend == "cpu" and config.args.tp_size == 1
    lifeless = _LIFELESS_STEP_SECONDS if computes_here else math.inf
    turn = Turn()

    def is_wanted() -> bool:
        pulse.expect(timeout)
        return mailbox.has_mail()

    while True:
        pulse.rest()
        plan = mailbox.receive()
        turn.wait()
        pulse.expect(timeout * _chunks(plan, device.prefill_chunk), lifeless)
        mailbox.send("scheduler", worker.step(plan))
        pulse.expect(timeout)
        worker.use_idle_time(is_wanted)


def _chunks(plan: StepPlan, usual_chunk: int) -> float:
    """A step that reads more of a prompt than is usual gets more time."""
    return max(sum(work.num_tokens for work in plan.assignments) / usual_chunk, 1)


def _exit_with_other_nodes(heartbeat: "Heartbeat") -> None:
    try:
        heartbeat.run()
    except LaunchError as error:
        Parent().give_up(str(error))


if __name__ == "__main__":
    run_child(sys.argv[1], run)
