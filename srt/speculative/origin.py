"""Who proposed a draft token."""

from enum import IntEnum


class Origin(IntEnum):
    MODEL = 0  # a head, or a STANDALONE draft
    NGRAM = 1
    PREDICTION = 2  # the request's own
    GRAMMAR = 3  # forced by the request's grammar
