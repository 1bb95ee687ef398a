"""The last commit, installed as a user would, serves with EAGLE from outside any checkout."""

import re
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from support.ci_register import register_cpu_ci, run_file
from support.paths import ROOT
from support.server import running_server

register_cpu_ci(est_time=400, suite="nightly-cpu", nightly=True)

PIP = [sys.executable, "-m", "pip", "--quiet"]
# What each module's code may not contain, since a CPU that is given it may lack that.
FORBIDDEN = {
    "portable": r"%[yz]mm|\tv[a-z0-9]+ .*%xmm",
    "avx2": r"%zmm|%k[0-7]|vpdp",
    "avx_vnni": r"%zmm|%k[0-7]|\tvpdp",  # its own have the prefix {vex}
    "avx512": r"vpdp|bf16ps",
    "avx512_vnni": r"bf16ps|%tmm",
    "avx512_bf16": r"%tmm",
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    subprocess.run([*PIP, "wheel", "--no-deps", "-w", folder, folder / "clone"], check=True)
    (folder / "clone").rename(folder / "gone")
    [built] = folder.glob("*.whl")
    return built


def install(source, folder):
    """Into a new environment, which borrows our dependencies but not our copy of the project."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/python*/site-packages")
    subprocess.run(
        [*PIP, "--python", folder / "bin/python", "install", "--no-deps", source], check=True
    )
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_with_its_own_kernels_and_head(source, request, tmp_path, monkeypatch):
    venv = tmp_path / "venv"
    install(request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}", venv)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    flags = ["--speculative-algorithm", "EAGLE"]
    with running_server(*flags, program=[venv / "bin/launch_server"]) as server:
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client.chat.completions.create(model="m", messages=chat, temperature=0)
        assert "Paris" in reply.choices[0].message.content
        assert server.json("/server_info")["attention_backend"] == "cpu"
        assert f"EAGLE with {venv}" in server.log()
        assert str(ROOT / "srt") not in server.log()


def test_the_wheel_has_every_file_of_the_packages(wheel):
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD", "srt", "sgl_kernel_xpu"]
    tracked = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        assert set(tracked) < set(archive.namelist())
        assert any(name.endswith("/LICENSE") for name in archive.namelist())


@pytest.mark.skipif("x86_64" not in sysconfig.get_platform(), reason="only x86 has several modules")
def test_the_wheel_does_not_depend_on_the_cpu_that_built_it(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)

    def code(isa):
        [module] = tmp_path.glob(f"srt/backends/cpu/_{isa}.*.so")
        return subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", module], text=True)

    highest = code("amx")
    for isa, pattern in FORBIDDEN.items():
        assert re.search(pattern, highest)
        assert not re.search(pattern, code(isa)), isa


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
