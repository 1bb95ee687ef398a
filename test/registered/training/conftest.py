import gc

import pytest


@pytest.fixture(autouse=True)
def _collecting_only_the_tests_garbage():
    """A run collects after each stage, and a walk over all imported modules takes 0.25 s."""
    gc.freeze()
    yield
    gc.unfreeze()
