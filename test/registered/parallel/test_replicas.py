"""--dp-size, with the real sglang-router."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from support.ci_register import register_cpu_ci, run_file
from support.processes import is_alive, listening, socket_folder
from support.server import LAUNCH_TIMEOUT, Server, starting_server, wait_for
from support.tiny_models import write_model

register_cpu_ci(est_time=20, suite="base-b-test-cpu")

KEY = "a-key-for-this-test"
CHAT = {"model": "m", "max_tokens": 60, "temperature": 0}


def ask(server, text, **fields):
    reply = server.client.chat.completions.create(
        messages=[{"role": "user", "content": text}],
        extra_body={"ignore_eos": True, **fields},
        **CHAT,
    )
    return reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens


def assert_salts_pass_the_router(server):
    """Call with one replica left, so that a miss can only be the salt's doing."""

    def in_chat(salt):
        return ask(server, "s" * 100, prompt_cache_key=salt)[1]

    def in_generate(salt):
        body = {"text": "t" * 100, "extra_key": salt, "sampling_params": {"max_new_tokens": 1}}
        return server.json("/generate", body)["meta_info"]["cached_tokens"]

    for cached_tokens in (in_chat, in_generate):
        assert [cached_tokens(salt) > 0 for salt in "aba"] == [False, False, True]


def test_two_replicas_serve_and_one_goes_on_when_the_other_is_killed(tmp_path):
    model = write_model(tmp_path, max_position_embeddings=4096)
    with starting_server("--dp", 2, "--api-key", KEY, model=model) as server:
        wait_for(lambda: server.process.poll() or "2 replicas" in server.log(), LAUNCH_TIMEOUT)
        parent = psutil.Process(server.process.pid)
        everyone = parent.children(recursive=True)
        replicas = [it for it in parent.children() if "srt.replicas.run_replica" in it.cmdline()]
        folders = [*map(socket_folder, replicas)]
        assert {address for address, _ in listening(parent)} == {"127.0.0.1"}
        assert not any(KEY in " ".join(process.cmdline()) for process in everyone)
        assert server.request("/generate", {"text": "a"}, headers={})[0] == 401
        for path, body in [("/workers", None), ("/flush_cache", {}), ("/v1/completions", {})]:
            assert server.request(path, body, headers={})[0] == 401
        assert KEY not in server.request("/workers")[1] + server.request("/get_server_info")[1]
        server.headers["Origin"] = "http://another-site.example"
        with server.send("/generate", {"text": "a"}).getresponse() as reply:
            assert reply.getheader("Access-Control-Allow-Origin") is None

        # A text goes back to the replica that has it cached, and both replicas get some.
        texts = [letter * 100 for letter in "abcdefgh"]
        with ThreadPoolExecutor(len(texts)) as pool:  # a new text goes to the less busy one
            answers = [answer for answer, _ in pool.map(partial(ask, server), texts)]
        again = [ask(server, text) for text in texts]
        assert [answer for answer, _ in again] == answers
        assert all(cached > 100 for _, cached in again)
        for replica in replicas:
            [(_, port)] = listening(replica)
            direct = Server(None, port, None, KEY)
            assert direct.state()["rounds"] > 0
            direct.client.close()

        replicas[0].kill()
        assert [ask(server, text)[0] for text in texts] == answers
        assert server.generate("a", max_new_tokens=2)["output_ids"]
        wait_for(lambda: "Going on without replica" in server.log())
        wait_for(lambda: not folders[0].exists())
        assert_salts_pass_the_router(server)

        body = {"model": "m", "prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}
        with server.send("/v1/completions", body).getresponse() as stream:
            server.process.send_signal(signal.SIGTERM)  # which lets open requests finish
            *_, last, done, _ = stream.read().decode().split("\n\n")
        assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"
        assert done == "data: [DONE]"
        assert server.process.wait(60) == 0
        wait_for(lambda: not any(map(is_alive, everyone)))
        assert not folders[1].exists()
        assert KEY not in server.log()


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
