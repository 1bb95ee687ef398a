"""Texts of the kinds at which tokenizers differ."""

import random

_PIECES = (
    *("1", "12", "2024", "3.14159", "1,000,000", "0x1F", "½", "٣"),
    *(" ", "  ", "    ", " " * 17, "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u2003"),
    *("def f(x):", "return x[0]", "{", "});", "->", "#include <stdio.h>", "__init__", "'ll", "'S"),
    *(
        "🦜",
        "👩‍👩‍👧",
        "✅",
        "🇩🇪",
        "你好",
        "世界。",
        "こんにちは",
        "한국어",
        "Cửa Việt",
        "é",
        "e\u0301",
    ),
    *("Steps:", "the", "Hello", "WORLD", "don't", ".", ",", "-", "...", "▁", "\x00", "\ufeff"),
)


def varied_texts(count, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(_PIECES, k=draw.randint(1, 24))) for _ in range(count)]
