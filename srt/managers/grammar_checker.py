"""Tries each new grammar in a process of its own, before the worker sees it.

A few lines of schema can take hours or gigabytes to compile, or overflow the stack. A thread could
not be stopped then, and would take the server down with it.
"""

import asyncio
import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial

import msgspec

from srt.errors import RequestError
from srt.sampling.grammar import GrammarError, GrammarKind, new_matcher, read_vocabulary, translate

MOST_CHARACTERS = 1 << 18
MOST_SECONDS = 1  # of CPU time. The worker compiles the grammar again, between two steps.
_MOST_MEMORY = 4 << 30
_STACK = 2 << 20  # well under the worker's, so that what passes here fits there
_REMEMBERED = 64


class _Verdict(msgspec.Struct):
    grammar: str = ""
    error: str | None = None


class GrammarChecker:
    """The process starts on first use, and ends with this one."""

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        self._vocabulary = (tokenizer_json, vocab_size)
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = ThreadPoolExecutor(1, "grammar")  # the only one that talks to the process
        self._verdict = lru_cache(_REMEMBERED)(self._ask)

    async def compile(self, kind: GrammarKind, text: str, field: str) -> str:
        if len(text) > MOST_CHARACTERS:
            raise RequestError(
                field, f"the grammar has {len(text)} characters; the limit is {MOST_CHARACTERS}"
            )
        loop = asyncio.get_running_loop()
        try:
            verdict = await loop.run_in_executor(self._thread, self._verdict, kind, text)
        except (GrammarError, UnicodeEncodeError) as error:
            raise RequestError(field, str(error)) from error
        if verdict.error is not None:
            raise RequestError(field, f"the grammar cannot be used: {verdict.error}")
        return verdict.grammar

    def close(self) -> None:
        self._thread.submit(self._end_process)

    def _ask(self, kind: GrammarKind, text: str) -> _Verdict:
        lines = [msgspec.json.encode((kind, text))]
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C reaches the parent alone
            )
            lines.insert(0, msgspec.json.encode(self._vocabulary))
        process = self._process
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(b"\n".join(lines) + b"\n")
            process.stdin.flush()
        if reply := process.stdout.readline():
            return msgspec.json.decode(reply, type=_Verdict)
        if process.wait() == -signal.SIGPROF:
            return _Verdict(error=f"it takes more than {MOST_SECONDS} s to compile")
        # Raised, so as not to be remembered: the process may have died of something else.
        raise GrammarError("the grammar crashed its compiler; it may be too large or too deep")

    def _end_process(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


def _check_until_input_ends() -> None:
    for kind, most in (resource.RLIMIT_DATA, _MOST_MEMORY), (resource.RLIMIT_CORE, 0):
        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(kind, (most, most))
    lines = sys.stdin.buffer
    read = cache(partial(read_vocabulary, *msgspec.json.decode(lines.readline())))
    for line in lines:
        try:
            vocabulary = read()
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)  # with no handler, this kills
            verdict = _Verdict(translate(*msgspec.json.decode(line)))
            new_matcher(vocabulary, verdict.grammar)
        except GrammarError as error:
            verdict = _Verdict(error=str(error))
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(msgspec.json.encode(verdict) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly if the parent has
    threading.stack_size(_STACK)
    threading.Thread(target=_check_until_input_ends).start()
