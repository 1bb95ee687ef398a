"""The decisions of scripts/serve and scripts/setup, on real venvs with a made-up pip."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import prepare
from bootstrap import SetupError, hardware
from bootstrap.environment import Environment
from srt.args.parser import parse_flags
from support.ci_register import register_cpu_ci, run_file

register_cpu_ci(est_time=10, suite="base-a-test-cpu")

PYPROJECT = """
[build-system]
requires = ["nanobind"]
[project]
dependencies = ["numpy"]
optional-dependencies = { test = ["pytest"], triton = ["triton"], sycl = ["sycl"] }
[tool.scikit-build]
cmake.source-dir = "csrc"
"""
PINNED = "install --constraint=PROJECT/constraints.txt"
BUILD = [
    f"{PINNED} nanobind cmake ninja",
    "install --no-deps --no-build-isolation --editable PROJECT",
]
TORCH_FROM_INDEX = "install torch=={1}+{0} --index-url https://download.pytorch.org/whl/{0}"


class OfflineEnvironment(Environment):
    """Records the commands that it is given. Those that hold a word of `failing` fail."""

    def __init__(self, project):
        super().__init__(project, project / ".venv")
        self.commands = []
        self.failing = []

    def run(self, *args, silent=False):
        command = " ".join(args).removeprefix("-m pip --disable-pip-version-check ")
        self.commands.append(command.replace(str(self.project), "PROJECT"))
        if any(word in command for word in self.failing):
            return False
        if "ensurepip" in command:
            self.add_package("pip")
        elif command.startswith("install torch==="):
            self.add_torch("2.13.0", cuda="13.0")
        elif command.startswith("install torch=="):
            self.add_torch("2.13.0", xpu="2025" if "+xpu" in command else None)
        return True

    def add_package(self, name, version="1"):
        for older in self.site_packages.glob(f"{name}-*.dist-info"):
            shutil.rmtree(older)
        metadata = self.site_packages / f"{name}-{version}.dist-info"
        metadata.mkdir()
        (metadata / "INSTALLER").touch()

    def add_torch(self, version, cuda=None, xpu=None):
        self.add_package("torch", version)
        package = self.site_packages / "torch"
        package.mkdir(exist_ok=True)
        (package / "version.py").write_text(f"__version__ = {version!r}\n{cuda = }\n{xpu = }")

    def serve(self, *flags):
        """The commands that setting up for these flags takes."""
        self.commands = []
        prepare.prepare_server(self, list(flags))
        return self.commands


def pretend(monkeypatch, *, nvidia=False, intel=False, driverless=False):
    monkeypatch.setattr(hardware, "has_intel_card", lambda: intel or driverless)
    monkeypatch.setattr(hardware, "has_nvidia_gpu", lambda: nvidia)
    monkeypatch.setattr(hardware, "has_intel_gpu", lambda: intel)


@pytest.fixture
def environment(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "constraints.txt").write_text("numpy==2.0")
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/kernel.cpp").touch()
    pretend(monkeypatch)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.delenv("ALULA_REQUIRE_SYCL", raising=False)
    monkeypatch.delenv("ALULA_UNPINNED", raising=False)
    return OfflineEnvironment(tmp_path)


def test_each_step_runs_once_and_again_when_its_inputs_change(environment):
    assert environment.serve() == [
        "-m ensurepip --default-pip",
        "install --no-deps torch==2.13.0+cpu",
        "install torch==2.13.0+cpu",
        *BUILD,
        f"{PINNED} numpy torch==2.13.0",
    ]
    assert environment.serve() == []
    assert environment.serve("--attention-backend", "triton") == [
        f"{PINNED} numpy triton torch==2.13.0"
    ]
    assert environment.serve() == []
    (environment.project / "csrc/kernel.cpp").write_text("// faster")
    assert environment.serve() == BUILD
    (environment.project / "constraints.txt").write_text("numpy==2.1")
    assert environment.serve() == [*BUILD, f"{PINNED} numpy torch==2.13.0"]
    assert environment.serve() == []


def test_the_pins_can_be_left_out_and_taken_up_again(environment, monkeypatch):
    environment.failing = ["numpy"]
    with pytest.raises(SetupError, match="set ALULA_UNPINNED=1"):
        environment.serve()
    environment.failing = []
    monkeypatch.setenv("ALULA_UNPINNED", "1")
    assert environment.serve()[-1] == "install numpy torch==2.13.0"
    assert environment.serve() == []
    monkeypatch.delenv("ALULA_UNPINNED")
    assert environment.serve()[-1] == f"{PINNED} numpy torch==2.13.0"


def test_the_pins_cannot_displace_the_users_torch(environment):
    with environment.opened():
        environment.add_torch("2.8.0+xpu", xpu="2025")
    assert environment.serve()[-1] == f"{PINNED} numpy torch==2.8.0+xpu"


@pytest.mark.parametrize("step", ["ensurepip", "torch", "nanobind", "--editable", "numpy"])
def test_a_step_that_failed_is_tried_again(environment, step):
    environment.failing = [step]
    with pytest.raises(SetupError):
        environment.serve()
    environment.failing = []
    assert any(step in command for command in environment.serve()[:2])
    assert environment.serve() == []


def test_a_half_installed_torch_is_installed_again(environment):
    environment.serve()
    (environment.site_packages / "torch-2.13.0.dist-info/INSTALLER").unlink()
    assert "install torch==2.13.0+cpu" in environment.serve()


@pytest.mark.parametrize(
    ("gpus", "flags", "expected"),
    [
        ({}, [], TORCH_FROM_INDEX.format("cpu", "2.13.0")),
        ({"intel": True}, [], TORCH_FROM_INDEX.format("xpu", "2.12.1")),
        ({"nvidia": True, "intel": True}, [], "install torch===2.13.0"),
        ({"nvidia": True}, ["--device=cpu"], TORCH_FROM_INDEX.format("cpu", "2.13.0")),
        ({}, ["--dtype", "float16", "--dev", "xpu"], TORCH_FROM_INDEX.format("xpu", "2.12.1")),
        (
            {"nvidia": True, "intel": True},
            ["--attention-backend", "intel_xpu"],
            TORCH_FROM_INDEX.format("xpu", "2.12.1"),
        ),
    ],
)
def test_the_build_of_torch_fits_the_machine(environment, monkeypatch, gpus, flags, expected):
    pretend(monkeypatch, **gpus)
    environment.failing = ["--no-deps torch"]  # pip's own sources have only the default build
    assert [c for c in environment.serve(*flags) if c.startswith("install torch")] == [expected]


def test_macos_takes_the_default_build(environment, monkeypatch):
    environment.failing = ["torch"]
    with environment.opened():
        monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(SetupError, match=r"could not install torch===2\.13\.0;"):
        environment.serve()


@pytest.mark.parametrize(
    ("torch", "flags", "is_kept"),
    [
        ({"version": "2.8.0+xpu", "xpu": "2025"}, [], True),
        ({"version": "2.8.0+xpu", "xpu": "2025"}, ["--device", "cpu"], True),
        ({"version": "2.8.0+xpu", "xpu": "2025"}, ["--device", "cuda"], False),
        ({"version": "2.10.0+cpu"}, ["--device", "cpu"], True),
        ({"version": "2.10.0+cpu"}, [], False),
        ({"version": "2.7.1+cpu"}, ["--device", "cpu"], False),
    ],
)
def test_a_torch_that_fits_is_kept(environment, monkeypatch, torch, flags, is_kept):
    pretend(monkeypatch, nvidia=True)
    with environment.opened():
        environment.add_torch(**torch)
    assert any(c.startswith("install torch") for c in environment.serve(*flags)) != is_kept


def test_the_triton_of_a_gpu_build_is_left_alone(environment):
    commands = environment.serve("--device", "xpu", "--attention-backend", "triton")
    assert commands[-1] == f"{PINNED} numpy torch==2.13.0"


def test_a_missing_compiler_is_named(environment, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SetupError, match=r"no-such-compiler.*apt install g\+\+"):
        environment.serve()


def test_an_arc_is_picked_and_needs_no_compiler_or_further_runtime(environment, monkeypatch):
    pretend(monkeypatch, intel=True)
    assert environment.serve("--attention-backend", "intel_xpu")[1:] == [
        "install --no-deps torch==2.12.1+xpu",
        "install torch==2.12.1+xpu",
        *BUILD,
        f"{PINNED} numpy torch==2.13.0",
    ]
    prepare.prepare_tests(environment, None)
    assert environment.commands[-1] == f"{PINNED} numpy pytest torch==2.13.0"


def test_other_builds_get_the_tested_sycl_runtime(environment):
    runtime = f"{PINNED} intel-opencl-rt==2025.3.2 intel-sycl-rt==2025.3.2 numpy"
    assert environment.serve("--attention-backend", "intel_xpu")[-1].startswith(runtime)
    prepare.prepare_tests(environment, None)
    assert environment.commands[-1] == f"{runtime} pytest sycl triton torch==2.13.0"


@pytest.mark.parametrize(
    ("gpus", "flags", "config", "added"),
    [
        ({"intel": True}, "", "", "--device xpu"),
        ({"nvidia": True, "intel": True}, "", "# device: cpu", "--device cuda"),
        ({"nvidia": True, "intel": True}, "", "attention-backend: intel_xpu", "--device xpu"),
        ({"intel": True}, "--attention-backend cpu", "", "--device cpu"),
        ({"intel": True}, "--device cpu", "", ""),
        ({"intel": True}, "-ngl 0", "", ""),
        ({"intel": True}, "-ngl 99", "", "--device xpu"),
        ({"intel": True}, "", "port: 1\ndevice: 'CPU'", ""),
        ({"intel": True}, "", '{"port": 1, "device": "cpu"}', ""),
        ({}, "", "", ""),  # PyTorch may still find one, as under WSL
    ],
)
def test_the_server_is_told_of_the_gpu(environment, monkeypatch, gpus, flags, config, added):
    pretend(monkeypatch, **gpus)
    (path := environment.project / "server.yaml").write_text(config)
    flags = ["--config", str(path), *flags.split()]
    assert prepare.prepare_server(environment, flags)[2:] == [*flags, *added.split()]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("key", ["device", "n_gpu_layers"])
def test_a_config_files_setting_is_found_in_any_encoding(tmp_path, encoding, key):
    value = "cpu" if key == "device" else "0"
    (path := tmp_path / "server.yaml").write_text(f"{key}: {value}\r\nport: 1", encoding)
    assert prepare.configured([path], key.removeprefix("n_"), [value]) == value


def test_a_config_in_a_pipe_is_left_for_the_server(environment, monkeypatch):
    pretend(monkeypatch, intel=True)
    os.mkfifo(pipe := environment.project / "pipe")
    flags = ["--config", str(pipe)]
    assert prepare.prepare_server(environment, flags)[2:] == flags


def test_of_two_gpus_the_installed_builds_is_served(environment, monkeypatch):
    pretend(monkeypatch, nvidia=True, intel=True)
    environment.serve("--device", "xpu")
    assert prepare.prepare_server(environment, ["--model", "m"])[-2:] == ["--device", "xpu"]


def test_an_arc_with_no_driver_is_pointed_out(environment, monkeypatch, capsys):
    pretend(monkeypatch, driverless=True)
    environment.serve()
    assert "has an Intel GPU, but not in /dev/dri" in capsys.readouterr().err


def test_arm_says_that_it_skips_sycl(environment, monkeypatch, capsys):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    prepare.prepare_tests(environment, None)
    assert "SKIPPING SYCL" in capsys.readouterr().err
    assert environment.commands[-1] == f"{PINNED} numpy pytest triton torch==2.13.0"
    monkeypatch.setenv("ALULA_REQUIRE_SYCL", "1")
    with pytest.raises(SetupError, match="SYCL cannot be tested"):
        prepare.prepare_tests(environment, None)


def test_the_default_model_is_served_only_when_none_is_named(environment):
    def served(flags):
        program, command, *words = prepare.prepare_server(environment, flags.split())
        assert (Path(program).name, command) == ("alula", "serve")
        return " ".join(words)

    for flags in ("--model-path m --port 1", "--model m", "--model=m", "--model-p m"):
        assert served(flags) == flags
    for flags in ("-m m", "-hf a/b:Q4_0", "--hf-repo=a/b", "--model_path m"):
        assert served(flags) == flags

    def model(flags):
        assert served(flags) == f"--config {prepare.DEFAULTS} {flags}"
        return parse_flags(["--config", str(prepare.DEFAULTS), *flags.split()]).model_path

    for flags in ("--port 1", "--speculative-algo standalone -md draft"):
        assert model(flags) == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    for flags in ("m --port 1", "--port 1 m", "--enable-metrics m"):
        assert model(flags) == "m"


@pytest.mark.parametrize(
    ("vendor", "model", "has_node", "expected"),
    [
        ("0x8086", "0x56a0", True, True),  # Arc A770
        ("0x8086", "0xe20b", True, True),  # Arc B580
        ("0x8086", "0xe20b", False, False),  # the same, not passed into the container
        ("0x8086", "0x9a49", True, False),  # Iris Xe
        ("0x1002", "0x5653", True, False),
    ],
)
def test_intel_gpus_are_told_by_their_pci_ids(tmp_path, vendor, model, has_node, expected):
    card = tmp_path / "sys/class/drm/renderD128/device"
    card.mkdir(parents=True)
    (card / "vendor").write_text(f"{vendor}\n")
    (card / "device").write_text(f"{model}\n")
    (card / "class").write_text("0x030000\n")
    (tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    (tmp_path / "sys/bus/pci/devices/0000:03:00.0").symlink_to(card)
    assert hardware.has_intel_card(tmp_path) == (model in ("0x56a0", "0xe20b"))
    if has_node:
        (tmp_path / "dev/dri/renderD128").mkdir(parents=True)
    assert hardware.has_intel_gpu(tmp_path) == expected


@pytest.mark.parametrize(
    ("output", "expected"), [("GPU 0: NVIDIA H100", True), ("NVIDIA-SMI has failed", False)]
)
def test_nvidia_smi_must_list_a_gpu(tmp_path, monkeypatch, output, expected):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not hardware.has_nvidia_gpu()
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {output}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert hardware.has_nvidia_gpu() == expected


def test_a_missing_python_is_named(monkeypatch):
    monkeypatch.setenv("PYTHON", "no-such-python")
    serve = Path(prepare.__file__).with_name("serve")
    result = subprocess.run([serve], capture_output=True, text=True)
    assert result.returncode == 1
    assert "no Python 3.11 or newer (tried: no-such-python)" in result.stderr


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
