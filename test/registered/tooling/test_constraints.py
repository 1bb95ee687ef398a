"""constraints.txt pins all that set-up installs, within the ranges of pyproject.toml."""

import re
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import pin_versions
from bootstrap import pins
from support.ci_register import register_cpu_ci, run_file

register_cpu_ci(est_time=1, suite="base-a-test-cpu")

CURE = "run scripts/pin_versions.py --add, after deleting any line that is out of range"


@pytest.fixture(scope="module")
def pinned():
    header, *lines = (pin_versions.ROOT / pins.FILE_NAME).read_text().splitlines()
    assert header.startswith("#")
    # No option, address or local build, which would tie the file to one machine.
    assert [line for line in lines if not re.fullmatch(r"[a-z0-9-]+==[a-z0-9.]+", line)] == []
    return dict(line.split("==") for line in lines)


def unmet(lines, pinned):
    needs = {line: Requirement(line) for line in lines}
    return [
        line
        for line, need in needs.items()
        if (name := canonicalize_name(need.name)) not in pins.LEFT_TO_TORCH
        and (need.marker is None or need.marker.evaluate({"python_version": "3.11", "extra": ""}))
        and not (name in pinned and need.specifier.contains(pinned[name]))
    ]


def test_every_range_has_a_pin_within_it(pinned):
    project = pin_versions.PYPROJECT["project"]
    lines = [*project["dependencies"], *pins.build_requirements(pin_versions.PYPROJECT)]
    lines += [line for extra in project["optional-dependencies"].values() for line in extra]
    assert unmet(lines, pinned) == [], CURE


def test_what_the_pinned_packages_need_is_pinned_too(pinned):
    lines = [
        line
        for package in distributions()
        if pinned.get(canonicalize_name(package.name)) == package.version
        for line in package.requires or []
    ]
    assert unmet(lines, pinned) == [], CURE


def test_the_choice_of_torch_is_left_free(pinned):
    of_a_build = re.compile(r"torch|triton|setuptools$|^nvidia-|^cuda-|^intel-")
    assert list(filter(of_a_build.search, pinned)) == []


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
