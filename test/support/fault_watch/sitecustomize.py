"""On PYTHONPATH throughout the tests. It copies the errors that a worker only logs into a file."""

import logging
import os

FILE_VARIABLE = "ALULA_TEST_FAULTS"
_LOGGERS = ("srt.speculative.faults", "srt.speculative.drafters.model.auto", "srt.training.online")


def watch():
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_note)


def _note(record):
    if record.levelno >= logging.ERROR:
        with open(os.environ[FILE_VARIABLE], "a") as file:
            print(logging.Formatter().format(record), file=file)
    return True


if __name__ == "sitecustomize" and FILE_VARIABLE in os.environ:
    watch()
