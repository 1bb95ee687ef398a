"""Servers that take turns between steps. Threads stand in for workers, with the real `Turn`."""

import socket
import threading
import time

import pytest

from srt.bench import interleaving
from srt.bench.interleaving import Gate, interleave
from srt.errors import LaunchError
from srt.utils.turn_taking import SOCKET_VARIABLE, Turn
from support.ci_register import register_cpu_ci, run_file

register_cpu_ci(est_time=2, suite="base-a-test-cpu")


class Machine:
    """Its clock moves only with the steps, each of which takes a server's own seconds."""

    def __init__(self, listener):
        self.now, self.steps, self.measured = 0, [], {}
        self._listener, self._in_use = listener, threading.Lock()

    def perf_counter(self):
        return self.now

    def server(self, name, steps, seconds, error=None):
        turn, gate = Turn(), Gate(self._listener.accept()[0])

        def work():
            started = gate.clock()
            for _ in range(steps):
                turn.wait()
                assert self._in_use.acquire(blocking=False), "two steps at once"
                time.sleep(0.002)
                self.steps.append(name)
                self.now += seconds
                self._in_use.release()
            self.measured[name] = gate.clock() - started
            if error:
                raise error

        return gate, work


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    monkeypatch.setenv(SOCKET_VARIABLE, "turns")
    monkeypatch.setattr(interleaving, "_TURN_SECONDS", 0.001)
    monkeypatch.setattr(interleaving, "_FIRST_TURN_SECONDS", 0.001)
    monkeypatch.setattr(interleaving, "_POLL_SECONDS", 0.001)
    with socket.create_server("turns", family=socket.AF_UNIX) as listener:
        monkeypatch.setattr(interleaving, "time", machine := Machine(listener))
        yield machine


def test_each_server_is_timed_for_its_own_steps_alone(machine):
    servers = dict([machine.server("a", 40, 1), machine.server("b", 25, 3)])
    for _ in range(2):  # the first burst leaves signals that were never answered
        machine.steps.clear()
        for result in interleave(servers):
            result.get()
        assert machine.measured == {"a": 40, "b": 75}
        assert "ab" in (order := "".join(machine.steps))
        assert "ba" in order


def test_a_server_that_fails_leaves_the_others_to_finish(machine):
    servers = [machine.server("a", 2, 1, LaunchError("It died.")), machine.server("b", 9, 1)]
    failed, finished = interleave(dict(servers))
    with pytest.raises(LaunchError, match="It died"):
        failed.get()
    finished.get()
    assert machine.measured["b"] == 9


def test_a_worker_says_so_if_the_bench_is_not_there(tmp_path, monkeypatch):
    monkeypatch.setenv(SOCKET_VARIABLE, str(tmp_path / "absent"))
    with pytest.raises(LaunchError, match=SOCKET_VARIABLE):
        Turn()


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
