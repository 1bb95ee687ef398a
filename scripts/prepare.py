"""Install what the tests, or the server, need on this machine."""

import argparse
import os
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from bootstrap import SetupError, hardware, pytorch, say
from bootstrap.environment import Environment

ROOT = Path(__file__).resolve().parents[1]
DEFAULTS = ROOT / "scripts" / "defaults.yaml"
IPEX_TORCH_VERSION = "2.8.0"
SHORT_FLAGS = {"-m": "--model", "-hf": "--hf-repo", "-hfr": "--hf-repo", "-ngl": "--gpu-layers"}
BACKENDS = ("cpu", "triton", "intel_xpu")  # those that bear on what is installed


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
    parser.add_argument("--config", action="append")
    parser.add_argument("--device", type=str.lower, choices=hardware.DEVICES)
    parser.add_argument("--attention-backend", type=str.lower)
    parser.add_argument("--hf-repo")
    parser.add_argument("--n-gpu-layers", "--gpu-layers")
    words = [re.sub(r"^-[\w-]+", lambda it: _long_name(it[0]), word) for word in flags]
    args, _ = parser.parse_known_args(words)
    configs = [Path(path).expanduser() for path in args.config or ()]
    named = args.device or configured(configs, "device", hardware.DEVICES)
    if named is None and (args.n_gpu_layers or configured(configs, "gpu.layers", ["0"])) == "0":
        named = "cpu"
    backend = args.attention_backend or configured(configs, "attention.backend", BACKENDS)

    with environment.opened():
        device = named or hardware.detect(backend, pytorch.installed_build(environment))
        build = pytorch.ensure(environment, device, insist=named is not None)
        environment.install_project(extras_for([backend], build))

    # Named, a GPU that PyTorch cannot use is an error, and not a quiet launch on the CPU.
    is_open = named is None and all(map(Path.is_file, configs))  # a pipe may name one
    if is_open and (device != "cpu" or backend == "cpu"):
        flags = [*flags, "--device", device]
    # Only the server's parser can tell a bare model from a flag's value, and it wins over a config.
    if (args.model_path, args.hf_repo, args.config) == (None, None, None):
        flags = ["--config", str(DEFAULTS), *flags]
    return [str(environment.folder / "bin" / "alula"), "serve", *flags]


def _long_name(flag: str) -> str:
    return SHORT_FLAGS.get(flag, flag.replace("_", "-"))


def configured(paths: Sequence[Path], key: str, choices: Sequence[str]) -> str | None:
    """A setting of the config files. YAML is not installed yet, and the server judges them."""
    try:
        stored = b"\n".join(path.read_bytes() for path in reversed(paths) if path.is_file())
    except OSError:
        return None
    # ASCII survives, even from UTF-16.
    text = stored.replace(b"\0", b"").replace(b"\r", b"\n").decode("latin-1")
    pattern = rf"""^[^#\n]*?(?<![a-z]){key}["']?\s*:\s*["']?({"|".join(choices)})\b"""
    found = re.search(pattern, text, re.MULTILINE | re.IGNORECASE)
    return found[1].lower() if found else None


def extras_for(backends: Sequence[str | None], build: str) -> list[str]:
    """The GPU builds of torch bring their own Triton, and the XPU build its own SYCL runtime."""
    extras = ["triton"] if "triton" in backends and build == "cpu" else []
    if "intel_xpu" in backends and build != "xpu" and has_sycl_runtime():
        extras.append("sycl")
    return extras


def has_sycl_runtime() -> bool:
    return (sys.platform, platform.machine()) == ("linux", "x86_64")


def prepare_tests(environment: Environment, device: str | None) -> None:
    with environment.opened():
        build = pytorch.ensure(environment, device or hardware.detect(), insist=device is not None)
        environment.install_project(["test", *extras_for(BACKENDS, build)])
    if has_sycl_runtime():
        return
    problem = "Intel's runtime needs Linux on x86-64"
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


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except SetupError as error:
        sys.exit(f"Set-up failed: {error}")
    except KeyboardInterrupt:
        say("Interrupted. Run the command again to carry on.")
        sys.exit(130)
