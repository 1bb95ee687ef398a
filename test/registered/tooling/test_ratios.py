"""The nightly job's verdict on given speeds."""

import measure_ratios
from support.ci_register import register_cpu_ci, run_file

register_cpu_ci(est_time=1, suite="base-a-test-cpu")


def judge(repeats, instruction_set="avx512_bf16"):
    return measure_ratios.judge(repeats, instruction_set)


def repeat(plain, eagle, **others):
    decoding = {"plain": plain, "EAGLE": eagle} | others
    return {name: {"decode": speed, "prefill": 100} for name, speed in decoding.items()}


def test_one_bad_repeat_is_outvoted_and_two_are_not(capsys):
    assert judge([repeat(10, 35), repeat(10, 12), repeat(5, 16)])
    assert "EAGLE / plain: 3.20 (1.20 to 3.50 in 3 repeats)" in capsys.readouterr().out
    assert not judge([repeat(10, 35), repeat(10, 12), repeat(10, 13)])
    assert "BELOW" in capsys.readouterr().out


def test_a_peer_counts_at_its_best(capsys):
    peers = {"llama.cpp": 8, "llama.cpp, flash": 9, "llama.cpp, draft": 12}
    judge([repeat(10, 36, **peers)])
    expected = "EAGLE / llama.cpp or llama.cpp, flash or llama.cpp, draft: 3.00"
    assert expected in capsys.readouterr().out


def test_a_cpu_with_fewer_free_rows_has_a_lower_floor_that_can_still_fail():
    assert not judge([repeat(10, 26)], "avx512_bf16")
    assert judge([repeat(10, 26)], "avx2")
    assert not judge([repeat(10, 15)], "avx2")


def test_a_server_that_decodes_nothing_fails():
    assert not judge([repeat(10, 0)])


def test_measuring_nothing_is_a_failure():
    assert not judge([{}])


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
