"""Runs one server for the length of a measurement."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil
from msgspec.structs import replace

from srt.args.parser import KEY_VARIABLES
from srt.args.server_args import ServerArgs
from srt.bench.interleaving import Gate
from srt.bench.lineup import PORT, to_flags
from srt.errors import LaunchError
from srt.managers.supervision.children import make_socket_folder
from srt.managers.supervision.lifeline import signal_on_close
from srt.speculative.planner.cache import CACHE_VARIABLE
from srt.utils.files import naming_errors
from srt.utils.turn_taking import SOCKET_VARIABLE

_STOP_SECONDS = 10
_IDLE_CORES = 0.25  # a server that takes more than this with no request is busy
_SAMPLE_SECONDS, _SAMPLES = 0.1, 30


@dataclass(frozen=True)
class ServerProcess:
    url: str
    process: psutil.Process
    launch_seconds: float
    gate: Gate | None  # of our own server

    def peak_memory(self) -> int:
        """The sum of its processes' peak resident sizes, in bytes."""
        lines = []
        for process in self._processes():
            with contextlib.suppress(OSError):
                lines += Path(f"/proc/{process.pid}/status").read_text().splitlines()
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))

    def wait_until_idle(self) -> bool:
        """False if it goes on taking cores. Thread pools spin for a moment after their work."""
        for _ in range(_SAMPLES):
            before = self._cpu_seconds()
            time.sleep(_SAMPLE_SECONDS)
            if self._cpu_seconds() - before < _IDLE_CORES * _SAMPLE_SECONDS:
                return True
        return False

    def _cpu_seconds(self) -> float:
        seconds = 0.0
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:2])
        return seconds

    def _processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


@contextlib.contextmanager
def running_server(launch: ServerArgs | list[str]) -> Iterator[ServerProcess]:
    """Launches our server with these settings, or any command, and waits until it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: it for name, it in os.environ.items() if name not in KEY_VARIABLES}
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as at_launch:
        listener = None
        if isinstance(launch, ServerArgs):
            listener = at_launch.enter_context(_private_listener())
            environment[SOCKET_VARIABLE] = listener.getsockname()
            environment.setdefault(CACHE_VARIABLE, "0")  # or one repeat would teach the next
            # The server must import what we do, and not what lies in the working folder.
            environment["PYTHONPATH"] = os.pathsep.join(sys.path)
            flags = to_flags(replace(launch, port=port))
            command = [sys.executable, "-P", "-m", "srt.launch_server", *flags]
        else:
            command = [word.replace(PORT, str(port)) for word in launch]
        url, started = f"http://127.0.0.1:{port}", time.perf_counter()
        process = stack.enter_context(_running(command, environment))
        with httpx2.Client(trust_env=False) as http:
            while not _is_ready(http, url):
                if process.poll() is not None:
                    raise LaunchError("The server did not start. Its message is above.")
                time.sleep(0.1)
        seconds = time.perf_counter() - started
        gate = Gate(stack.enter_context(listener.accept()[0])) if listener else None
        at_launch.close()
        yield ServerProcess(url, psutil.Process(process.pid), seconds, gate)


@contextlib.contextmanager
def _private_listener() -> Iterator[socket.socket]:
    folder = make_socket_folder()
    try:
        with socket.create_server(f"{folder}/turns", family=socket.AF_UNIX) as listener:
            yield listener
    finally:
        shutil.rmtree(folder)


@contextlib.contextmanager
def _running(command: list[str], environment: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """Its output goes to our stderr. It is a process group, so a wrapper's children end too."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        with naming_errors("run", command[0]):
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        signal_on_close(theirs, process.pid, signal.SIGTERM)
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # to unwind
        try:
            yield process
        finally:
            for stop in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, stop)
                    process.wait(_STOP_SECONDS)
            signal.signal(signal.SIGTERM, previous_handler)


def _is_ready(http: httpx2.Client, url: str) -> bool:
    """While it loads, our server refuses connections, and llama.cpp's answers 503."""
    with contextlib.suppress(httpx2.TransportError):
        return http.get(f"{url}/v1/models").status_code != 503
    return False
