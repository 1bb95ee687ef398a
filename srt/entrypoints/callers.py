"""Who sent a request. The guards decide that once, and routes read it from the scope."""

import msgspec
from starlette.types import Scope


class Caller(msgspec.Struct, frozen=True):
    """The defaults are the program that holds an Engine."""

    key: int | None = None  # the place of its API key among the server's, and never the key
    address: str = ""
    is_admin: bool = True  # may flush the cache, and abort anyone's requests

    @property
    def owner(self) -> str:
        """Marks its requests."""
        return f"{self.key} {self.address}"


def caller_of(scope: Scope) -> Caller:
    return scope["caller"]
