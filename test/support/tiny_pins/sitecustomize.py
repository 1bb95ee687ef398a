"""On a server's PYTHONPATH, this pins the mock hub's owner/small in place of the real drafters.

With ALULA_TEST_BROKEN set to a method such as `module:Class.name`, the worker's first call fails.
"""

import os
import sys
from pkgutil import resolve_name

from srt.weights import pinned

TINY = pinned.Pin("owner/small", "1" * 40, "MIT", megabytes=1, num_weights=10_000)


def break_once(method):
    owner, _, name = method.rpartition(".")
    owner = resolve_name(owner)
    working = getattr(owner, name)

    def fail(*_, **__):
        setattr(owner, name, working)
        raise RuntimeError("a planted fault")

    setattr(owner, name, fail)


if __name__ == "sitecustomize":
    pinned.PINS.clear()
    pinned.PINS[TINY.name] = TINY
    is_rank_0 = {"srt.managers.worker.run_worker", "worker"} <= set(sys.orig_argv)
    if is_rank_0 and "ALULA_TEST_BROKEN" in os.environ:
        break_once(os.environ["ALULA_TEST_BROKEN"])
