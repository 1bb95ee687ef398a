"""Checks that a launch fails, and with which words."""

import re

import pytest

from srt.errors import LaunchError
from support.in_process import InProcess


def assert_refused(model, *words, **settings):
    with pytest.raises(LaunchError, match="(?s)" + ".*".join(map(re.escape, words))):
        InProcess(model, max_total_tokens=64, **settings)
