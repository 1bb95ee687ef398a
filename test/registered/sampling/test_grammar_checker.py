"""A grammar that is wrong, huge or slow is refused, and the next one is still checked."""

import asyncio
import json

import pytest

from srt.errors import RequestError
from srt.managers.grammar_checker import MOST_CHARACTERS, GrammarChecker
from srt.sampling.grammar import translate
from support.ci_register import register_cpu_ci, run_file
from support.toy_tokenizers import byte_level

register_cpu_ci(est_time=6, suite="base-a-test-cpu")

# Each `anyOf` multiplies the cases that the compiler has to intersect.
EXPLOSIVE = {
    "allOf": [
        {"anyOf": [{"properties": {f"{key}-{case}": {"const": case}}} for case in range(4)]}
        for key in range(30)
    ]
}
# A chain of rules, which is followed by recursion.
DEEP = "start: A0\n" + "".join(f'A{at}: "a" A{at + 1}\n' for at in range(12_000)) + 'A12000: "a"'
# Each class is case-folded over all of Unicode. That is far beyond the limit on any CPU.
SLOW = "(?i)" + r"[\w\W]" * 40_000


@pytest.fixture(scope="module")
def check():
    checker = GrammarChecker(byte_level().to_str(), 300)
    yield lambda kind, text: asyncio.run(checker.compile(kind, text, "the_field"))
    checker.close()


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        pytest.param("json_schema", "{", "EOF", id="not JSON"),
        pytest.param("json_schema", '{"type": "colour"}', "colour", id="no such type"),
        pytest.param("json_schema", '{"uniqueItems": true}', "uniqueItems", id="not enforced"),
        pytest.param("json_schema", '{"$ref": "#/$defs/gone"}', "gone", id="no such definition"),
        pytest.param("json_schema", '{"enum": []}', "(?i)unsatisfiable", id="nothing fits"),
        pytest.param("json_schema", "[" * 5000, "recursion limit", id="nested"),
        pytest.param("json_schema", json.dumps(EXPLOSIVE), "too large", id="explosive"),
        pytest.param("regex", SLOW, "more than 1 s", id="slow"),
        pytest.param("regex", "(a", "unclosed group", id="regex"),
        pytest.param("regex", "\ud800", "surrogate", id="surrogate"),
        pytest.param("regex", "a" * (MOST_CHARACTERS + 1), "the limit is", id="long"),
        pytest.param("ebnf", "root ::= missing", "missing", id="no such rule"),
        pytest.param("lark", DEEP, "too deep", id="deep"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(check, kind, text, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        check(kind, text)
    assert refusal.value.field == "the_field"
    sound = f"a{{{len(text) % 100}}}"
    assert check("regex", sound) == translate("regex", sound)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
