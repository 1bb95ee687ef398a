"""Two network namespaces on one cable, which reach nothing else and vanish with the test."""

import contextlib
import ctypes
import os
import subprocess

_CLONE_NEWNET = 0x40000000
_OWN = "/proc/thread-self/ns/net"
_LIBC = ctypes.CDLL(None, use_errno=True)


class Namespace:
    def __init__(self):
        """Raises OSError where namespaces are not permitted."""
        with _coming_back():
            _check(_LIBC.unshare(_CLONE_NEWNET))
            self._descriptor = os.open(_OWN, os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    @contextlib.contextmanager
    def entered(self):
        """The sockets, threads and processes that this thread makes meanwhile are inside."""
        with _coming_back():
            _check(_LIBC.setns(self._descriptor, _CLONE_NEWNET))
            yield

    def ip(self, *commands):
        with self.entered():
            for command in commands:
                subprocess.run(["ip", *command.split()], check=True)

    def close(self):
        os.close(self._descriptor)


@contextlib.contextmanager
def cabled_pair(addresses):
    with contextlib.closing(Namespace()) as first, contextlib.closing(Namespace()) as second:
        first.ip(f"link add name cable type veth peer name cable netns {second.path}")
        for namespace, address in zip((first, second), addresses, strict=True):
            namespace.ip(f"address add {address}/24 dev cable")
            namespace.ip("link set dev cable up", "link set dev lo up")
        yield first, second


@contextlib.contextmanager
def _coming_back():
    with open(_OWN, "rb") as before:
        inode = os.fstat(before.fileno()).st_ino
        try:
            yield
        finally:
            if os.stat(_OWN).st_ino != inode:
                _check(_LIBC.setns(before.fileno(), _CLONE_NEWNET))


def _check(result):
    if result:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
