"""Makes plain `pytest` run the CPU suites of a pull request, all in one process."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support.fault_watch import sitecustomize as fault_watch
from support.registry import REGISTERED, RegistryError, read_file

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

_FAULTS = pytest.StashKey()


def pytest_configure(config):
    # All that the openai client says on each call of /v1/completions.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")
    config.stash[_FAULTS] = _watch_for_faults(config)
    os.environ["ALULA_WEIGHT_CACHE_GIB"] = "0"  # or tests would fill the user's, and depend on it
    os.environ["ALULA_PLANNER_CACHE"] = "0"  # likewise


def _watch_for_faults(config):
    """The file where this process, and each Python below it, notes the faults that it survives."""
    faults, patch = tempfile.NamedTemporaryFile("r", suffix=".faults"), pytest.MonkeyPatch()  # noqa: SIM115
    config.add_cleanup(faults.close)
    config.add_cleanup(patch.undo)
    folder = str(Path(fault_watch.__file__).parent)
    patch.setenv(fault_watch.FILE_VARIABLE, faults.name)
    patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
    patch.setattr(sys, "path", [folder, *sys.path])  # which an Engine hands to its worker
    fault_watch.watch()
    return faults


@pytest.fixture
def expected_faults():
    """For a test that makes a drafter or the online learner fail."""


@pytest.fixture
def dirty_scratch(monkeypatch):
    """Fills new tensors with NaN or the largest integer. On a CPU they would often hold zeros."""
    import torch

    def dirty(allocate):
        def wrapper(*args, **options):
            tensor = allocate(*args, **options)
            if tensor.dtype.is_floating_point:
                return tensor.fill_(torch.nan)
            return tensor.fill_(torch.iinfo(tensor.dtype).max)

        return wrapper

    monkeypatch.setattr(torch.Tensor, "new_empty", dirty(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", dirty(torch.empty_like))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A server survives its drafter with the same text, so a test's own checks would all pass."""
    try:
        return (yield)
    finally:
        faults = item.config.stash[_FAULTS].read()
        if faults and "expected_faults" not in item.fixturenames:
            pytest.fail(f"A fault that the test did not expect:\n{faults}", pytrace=False)


pytest_runtest_teardown = pytest_runtest_call


@pytest.fixture(autouse=True, scope="session")
def _no_heads_of_the_user(tmp_path_factory):
    """A head that the user trained would be chosen over the shipped ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


def pytest_ignore_collect(collection_path):
    """Pytest does not ask about a file that is named on the command line: that one always runs."""
    if REGISTERED not in collection_path.parents or not collection_path.match("test_*.py"):
        return None
    try:
        registrations = read_file(collection_path)
    except RegistryError:
        return None  # It runs, and test_run_suite.py reports the bad registration.
    if any(r.hardware == "cpu" and not r.nightly and not r.disabled for r in registrations):
        return None
    return True
