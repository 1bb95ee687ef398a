#!/usr/bin/env python3
"""Run one suite of test/registered, each file in its own process, or list the suites."""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from support.registry import REGISTERED, SUITES, RegistryError, is_nightly, read_folder


def main(argv, folder=REGISTERED):
    args = parse_args(argv)
    try:
        registrations = read_folder(folder)
    except RegistryError as error:
        return fail(str(error))
    chosen = [
        entry
        for entry in registrations
        if args.hw in (None, entry.hardware)
        and args.suite in (None, entry.suite)
        and (entry.nightly or not args.nightly)
    ]
    disabled = [entry for entry in chosen if entry.disabled]
    enabled = [entry for entry in chosen if not entry.disabled]
    if args.auto_partition_size is not None:
        enabled = partition(enabled, args.auto_partition_size)[args.auto_partition_id]

    print_listing(enabled + disabled)
    if args.list:
        return 0
    if not enabled:
        return fail(f"There is no file to run in {args.suite}.")
    if not has_device(args.hw):
        return fail(f"{args.suite} needs a {args.hw} device, and PyTorch finds none.")

    failures, passed = [], 0
    for entry in enabled:
        failure = run(entry, args.timeout_per_file or max(1200, 4 * entry.est_time))
        if failure is None:
            passed += 1
            continue
        failures.append(f"FAILED {os.path.relpath(entry.path)}: {failure}")
        if not args.continue_on_error:
            break
    skipped = len(disabled) + len(enabled) - passed - len(failures)
    print(*failures, f"files: {passed} passed, {len(failures)} failed, {skipped} skipped", sep="\n")
    return 1 if failures else 0


def parse_args(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hw", choices=SUITES)
    parser.add_argument("--suite")
    parser.add_argument("--nightly", action="store_true", help="needed to run a nightly suite")
    parser.add_argument("--list", action="store_true", help="show the files and run nothing")
    parser.add_argument(
        "--timeout-per-file",
        type=float,
        metavar="SECONDS",
        help="default: 1200, or more for a long file",
    )
    parser.add_argument("--continue-on-error", action="store_true")
    parser.add_argument("--auto-partition-id", type=int, help="the part to run, counted from 0")
    parser.add_argument("--auto-partition-size", type=int, help="the number of parts")
    args = parser.parse_args(argv)

    if not args.list and not (args.hw and args.suite):
        parser.error("give --hw and --suite, or --list")
    known = SUITES[args.hw] if args.hw else [name for names in SUITES.values() for name in names]
    if args.suite and args.suite not in known:
        parser.error(f"unknown --suite {args.suite}; choose from {', '.join(known)}")
    if not args.list and args.nightly != is_nightly(args.suite):
        parser.error(f"{args.suite} runs {'without' if args.nightly else 'with'} --nightly")
    part, parts = args.auto_partition_id, args.auto_partition_size
    if (part, parts) != (None, None) and part not in range(parts or 0):
        parser.error("--auto-partition-id must be from 0 to --auto-partition-size minus 1")
    return args


def partition(registrations, count):
    """Split into `count` parts of similar length: longest file first, into the lightest part."""
    parts = [[] for _ in range(count)]
    for entry in sorted(registrations, key=lambda entry: (-entry.est_time, entry.path)):
        min(parts, key=total_time).append(entry)
    return parts


def total_time(registrations):
    return sum(entry.est_time for entry in registrations if not entry.disabled)


def print_listing(registrations):
    for hardware, suite in sorted({(entry.hardware, entry.suite) for entry in registrations}):
        members = [entry for entry in registrations if entry.suite == suite]
        print(f"{suite} (--hw {hardware}), about {total_time(members):g} s")
        for entry in members:
            note = f"  (disabled: {entry.disabled})" if entry.disabled else ""
            print(f"  {entry.est_time:5g} s  {os.path.relpath(entry.path)}{note}")


def has_device(hardware):
    if hardware == "cpu":
        return True
    # Asked in a child, so that this process holds no GPU memory while the tests run.
    probe = f"import torch; raise SystemExit(not torch.{hardware}.is_available())"
    return subprocess.run([sys.executable, "-c", probe]).returncode == 0


def run(entry, timeout):
    """Run one file. Returns what went wrong, or None."""
    print(f"\n== {os.path.relpath(entry.path)}", flush=True)
    tests = Path(__file__).resolve().parent
    folders = [tests, tests.parent / "scripts"]  # as in pyproject.toml, for pytest
    search_path = filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")])
    env = os.environ | {
        "ALULA_TEST_DEVICE": entry.hardware,
        "PYTHONPATH": os.pathsep.join(search_path),
    }
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, entry.path, "-f"], env=env)
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        kill_tree(process)
        return f"timed out after {timeout:g} s"
    print(f"== took {time.monotonic() - start:.0f} s (estimate: {entry.est_time:g} s)")
    return f"exit status {status}" if status else None


def kill_tree(process):
    """A hung test's servers would otherwise keep the device from the files after it."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()


def fail(message):
    sys.stdout.flush()
    print(message, file=sys.stderr)
    return 1


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
