name: Nightly CPU

on:
  schedule:
    - cron: "43 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        part: [0, 1, 2] # of about an hour each
    env:
      ALULA_REQUIRE_SYCL: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/setup-node@v5
        with:
          node-version: "22"
      - run: sudo apt-get update && sudo apt-get install --yes g++-aarch64-linux-gnu qemu-user
      - run: scripts/setup
      - run: >-
          .venv/bin/python test/run_suite.py
          --hw cpu --suite nightly-cpu --nightly --continue-on-error
          --auto-partition-id ${{ matrix.part }} --auto-partition-size 3

  slow-cases:
    name: The cases that pull requests leave out
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      ALULA_REQUIRE_BROWSER: "1"
      ALULA_REQUIRE_SYCL: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: scripts/test -m slow

  machine-code:
    name: No kernel spills, lacks DPAS or is over its budget
    runs-on: ubuntu-24.04
    container: debian:13 # whose unstable branch has a current GPU compiler
    timeout-minutes: 90
    env:
      ALULA_REQUIRE_OCLOC: "1"
    steps:
      - run: apt-get update && apt-get install --yes ca-certificates g++ git python3-dev python3-venv
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: scripts/test test/registered/backends/intel_xpu/test_machine_code_matrix.py

  speed:
    name: No ratio has regressed
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: scripts/setup
      - run: .venv/bin/alula bench --repeats 3 --output greedy.json
      - run: .venv/bin/alula bench --repeats 3 --temperature 0.8 --output sampled.json
      - run: .venv/bin/python scripts/check_ratios.py greedy.json sampled.json
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: speeds
          path: |
            greedy.json
            sampled.json

  ipex:
    name: torch 2.8 with intel-extension-for-pytorch
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/test-ipex --continue-on-error

  newest:
    name: The newest versions that pyproject.toml allows
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      ALULA_UNPINNED: "1"
      ALULA_REQUIRE_BROWSER: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      # Set-up keeps a torch that is already there.
      - run: python -m venv .venv && .venv/bin/pip install --no-cache-dir torch
      - run: scripts/setup && .venv/bin/pip freeze
      - run: scripts/test
