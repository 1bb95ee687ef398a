"""However one of the three processes ends, the others end too and leave nothing behind."""

import signal
import socket

import pytest
from safetensors.numpy import save_file

from support.ci_register import register_cpu_ci, run_file
from support.processes import Family, assert_both_fail, open_requests
from support.server import linked_model, running_server, starting_server, wait_for

register_cpu_ci(est_time=70, suite="base-b-test-cpu")


def has_torch(process):
    return any("libtorch" in region.path for region in process.memory_maps())


@pytest.mark.parametrize("role", [pytest.param("scheduler", marks=pytest.mark.slow), "worker"])
def test_a_dead_child_fails_open_requests_and_the_server(role):
    with running_server() as server:
        family = Family(server)
        requests = open_requests(server)
        family.children[role].kill()
        assert_both_fail(*requests, f"The {role} process died")
        family.assert_ends(1)
        assert f"error: The {role} process died of signal 9" in server.log()


@pytest.mark.slow
def test_ctrl_c_ends_open_requests_and_does_not_wait_for_a_stalled_client():
    with (
        running_server() as server,
        socket.create_connection(("127.0.0.1", server.port)) as stalled,
    ):
        family = Family(server)
        assert f"Ready at {server.url}" in server.log()
        processes = family.children | {"parent": family.parent}
        assert [role for role, process in processes.items() if has_torch(process)] == ["worker"]

        stalled.sendall(b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        requests = open_requests(server)
        server.process.send_signal(signal.SIGINT)
        assert_both_fail(*requests, "shutting down")
        family.assert_ends(0)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)]
)
def test_a_signal_during_loading(number, status, tmp_path):
    long_folder = tmp_path / ("longer-than-a-socket-path" * 5)
    long_folder.mkdir()
    with starting_server(env={"TMPDIR": str(long_folder)}) as server:
        family = Family(server)
        wait_for((family.folder / "worker").exists)
        server.process.send_signal(number)
        family.assert_ends(status)
        assert "Ready" not in server.log()


def assert_launch_fails(model, cause, *flags):
    with starting_server(*flags, model=model) as server:
        assert server.process.wait(600) == 1
        *before, last = server.log().splitlines()
        assert last.startswith("alula: error: ")
        assert cause in last
        assert all(" INFO " in line for line in before)


def test_an_error_in_the_parent_is_one_message(tmp_path):
    assert_launch_fails(tmp_path, "has no config.json")


@pytest.mark.slow
def test_an_error_in_the_worker_is_one_message(tmp_path):
    linked_model(tmp_path, without=["model.safetensors"])
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    assert_launch_fails(tmp_path, "model.safetensors")


@pytest.mark.slow
def test_too_little_memory_is_said_before_any_weight_is_read(tmp_path):
    linked_model(tmp_path, without=["model.safetensors"])
    save_file({}, tmp_path / "model.safetensors")  # the plan reads only its header
    assert_launch_fails(tmp_path, "would fit with: --max-total-tokens", "--max-total-tokens", 10**9)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
