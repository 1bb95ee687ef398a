"""Install what the tests, or the server, need on this machine."""

import argparse
import os
import platform
import sys
from pathlib import Path

from bootstrap import SetupError, hardware, pytorch, say
from bootstrap.environment import Environment

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
IPEX_TORCH_VERSION = "2.8.0"


def main(argv: list[str]) -> None:
    if argv[:1] == ["--serve"]:
        command = prepare_server(Environment(ROOT, ROOT / ".venv"), argv[1:])
        os.execv(command[0], command)

    parser = argparse.ArgumentParser(prog="scripts/setup", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--device", choices=hardware.DEVICES, help="default: detected")
    choice.add_argument("--ipex-venv", type=Path, help="set this up, on torch 2.8, and not .venv")
    args = parser.parse_args(argv)
    if args.ipex_venv:
        prepare_ipex_tests(Environment(ROOT, args.ipex_venv.absolute()))
    else:
        prepare_tests(Environment(ROOT, ROOT / ".venv"), args.device)


def prepare_server(environment: Environment, flags: list[str]) -> list[str]:
    """Install what these flags call for, and return the command that serves."""
    parser = argparse.ArgumentParser(prog="scripts/serve", add_help=False)
    parser.add_argument("--model-path", "--model")
    parser.add_argument("--config")
    parser.add_argument("--device", type=str.lower, choices=hardware.DEVICES)
    parser.add_argument("--attention-backend", type=str.lower)
    args, _ = parser.parse_known_args(flags)
    backend = args.attention_backend

    device = args.device or hardware.detect(backend)
    with environment.opened():
        build = pytorch.ensure(environment, device, insist=args.device is not None)
        # The GPU builds of torch bring their own Triton, and Intel's must not be overwritten.
        environment.install_project(["triton"] if backend == "triton" and build == "cpu" else [])
        if backend == "intel_xpu":
            if not build_sycl_kernels(environment):
                raise SetupError("--attention-backend intel_xpu needs the SYCL kernels; see above.")
        elif backend is None and device == "xpu" and not build_sycl_kernels(environment):
            say("WARNING: the SYCL kernels were not built, so the server falls back to triton.")

    if args.model_path is None and args.config is None:
        # These go first, so that the user's own --speculative-algorithm wins.
        flags = ["--model-path", DEFAULT_MODEL, "--speculative-algorithm", "EAGLE", *flags]
    return [str(environment.folder / "bin" / "launch_server"), *flags]


def prepare_tests(environment: Environment, device: str | None) -> None:
    with environment.opened():
        build = pytorch.ensure(environment, device or hardware.detect(), insist=device is not None)
        environment.install_project(["test", "triton"] if build == "cpu" else ["test"])
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            problem = "Intel's compiler needs Linux on x86-64"
        elif not build_sycl_kernels(environment):
            problem = "its kernels were not built (see above)"
        else:
            return
    if os.environ.get("ALULA_REQUIRE_SYCL") == "1":
        raise SetupError(f"ALULA_REQUIRE_SYCL=1, but SYCL cannot be tested: {problem}.")
    rule = "!" * 80
    say(f"\n{rule}\nSKIPPING SYCL: {problem}. intel_xpu goes UNTESTED.\n{rule}")


def prepare_ipex_tests(environment: Environment) -> None:
    with environment.opened():
        if pytorch.installed_build(environment) is None:
            try:
                pytorch.install(environment, "cpu", IPEX_TORCH_VERSION)
            except SetupError:
                say("No CPU build of torch 2.8 is within reach. Taking the default (several GB).")
                pytorch.install(environment, "cuda", IPEX_TORCH_VERSION)
        environment.install_project(["test", "ipex"])


def build_sycl_kernels(environment: Environment) -> bool:
    return environment.run("-m", "sgl_kernel_xpu.build")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except SetupError as error:
        sys.exit(f"Set-up failed: {error}")
    except KeyboardInterrupt:
        say("Interrupted. Run the command again to carry on.")
        sys.exit(130)
