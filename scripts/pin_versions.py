"""Rewrite constraints.txt with the newest versions that pyproject.toml allows.

Run it with .venv's Python, which should be the oldest that the project supports. It installs
nothing: the next `.ci/run` installs the new versions and tests them.
"""

import argparse
import json
import subprocess
import sys
import tomllib
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from bootstrap import pins
from bootstrap.environment import Environment
from bootstrap.pytorch import installed_build

ROOT = Path(__file__).resolve().parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
HEADER = "# The tested versions, which set-up installs. scripts/pin_versions.py writes this file.\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--add", action="store_true", help="keep the pins, and add what they lack")
    args = parser.parse_args()
    oldest = PYPROJECT["project"]["requires-python"].replace(">=", "==") + ".*"
    if not SpecifierSet(oldest).contains("{}.{}".format(*sys.version_info)):
        sys.exit(f"Run this with Python{oldest}: a later one takes versions that it cannot run.")
    if installed_build(Environment(ROOT, Path(sys.prefix))) != "cpu":
        sys.exit("Run this with torch's CPU build, or a GPU's libraries would be pinned too.")

    path = ROOT / pins.FILE_NAME
    versions = resolve(requirements(), ["--constraint", str(path)] if args.add else [])
    lines = [f"{name}=={versions[name]}\n" for name in sorted(versions)]
    path.write_text(HEADER + "".join(lines))


def requirements() -> list[Requirement]:
    """Those of the project, its extras and its build, with torch's own in the place of torch."""
    project = PYPROJECT["project"]
    ours = [*project["dependencies"], *pins.build_requirements(PYPROJECT)]
    ours += [line for extra in project["optional-dependencies"].values() for line in extra]
    of_torch = [line for line in requires("torch") or [] if ";" not in line]  # not its extras
    everything = map(Requirement, ours + of_torch)
    return [each for each in everything if each.name not in pins.LEFT_TO_TORCH]


def resolve(wanted: list[Requirement], options: list[str]) -> dict[str, str]:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed"]
    result = subprocess.run(
        [*pip, "--report", "-", *options, *map(str, wanted)], stdout=subprocess.PIPE
    )
    if result.returncode:
        sys.exit("pip could not resolve the requirements; see above.")
    packages = [item["metadata"] for item in json.loads(result.stdout)["install"]]
    versions = {str(canonicalize_name(each["name"])): each["version"] for each in packages}
    return {name: version for name, version in versions.items() if name not in pins.LEFT_TO_TORCH}


if __name__ == "__main__":
    main()
