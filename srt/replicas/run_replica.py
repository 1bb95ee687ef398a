"""One replica's server. Its settings come on standard input, since they may hold the key."""

import logging
import sys

import msgspec

from srt.errors import LaunchError
from srt.launch_server import launch_one
from srt.logs import configure_logging
from srt.managers.lifeline import Parent
from srt.server_args import ServerArgs

# What the router's probes would log, and a URL that is not for clients.
_UNTOLD = ("GET /health ", "PRI * HTTP/2.0", "Invalid HTTP request", "Ready at ")


def _label(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    record.msg, record.args = f"Replica {sys.argv[1]}: {message}", ()
    return not any(words in message for words in _UNTOLD)


if __name__ == "__main__":
    parent = Parent()
    args = msgspec.json.decode(sys.stdin.buffer.read(), type=ServerArgs)
    configure_logging(args.log_level)
    for handler in logging.getLogger().handlers:
        handler.addFilter(_label)
    try:
        launch_one(args)
    except LaunchError as error:
        parent.give_up(str(error))
