"""A text in a draft's tokens and template, against what its own tokenizer and template give."""

from functools import cache
from random import Random

import pytest

from srt.chat.dialect import read_dialect
from srt.chat.request import Chat
from srt.chat.template import ChatTemplate
from srt.models.config import load_model_config
from srt.speculative.drafters.translation.text import ShadowText
from srt.tokenization.model_tokenizer import ModelTokenizer
from srt.tokenization.spelling import spell
from srt.tokenization.translation import Translation
from srt.weights.hub import fetch_tokenizer
from support import two_tokenizers
from support.ci_register import register_cpu_ci, run_file
from support.tiny_models import SMOLLM
from support.two_tokenizers import CHATS

register_cpu_ci(est_time=8, suite="nightly-cpu", nightly=True)

PAIRS = [
    ("byte_level", "sentencepiece"),
    ("sentencepiece", "byte_level"),
    ("sentencepiece", SMOLLM),
    (SMOLLM, "sentencepiece"),
]
WORDS = [*" ".join(CHATS.values()).split(" "), "\n\n", "\n    ", "  ", "e\u0301", "1234567", "\t"]


@pytest.fixture(scope="module")
def tokenizer_of(tmp_path_factory):
    @cache
    def load(name):
        if name == SMOLLM:
            return ModelTokenizer(fetch_tokenizer(load_model_config(name).folder))
        getattr(two_tokenizers, name)().save_pretrained(folder := tmp_path_factory.mktemp(name))
        return ModelTokenizer(folder)

    return load


@pytest.fixture(scope="module", params=PAIRS, ids=" to ".join)
def pair(request, tokenizer_of):
    tokenizers = [*map(tokenizer_of, request.param)]
    dialects = [read_dialect(it, it.backend.get_vocab_size() + 5, ()) for it in tokenizers]
    return Translation(*dialects), *tokenizers


def prompt_ids(tokenizer, *contents):
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": role, "content": it} for role, it in zip(roles, contents, strict=False)]
    rule = {"role": "system", "content": "Be brief."}
    return ChatTemplate(tokenizer).encode(Chat([rule, *messages]), 4096)[1]


def test_a_chat_reads_as_the_drafts_own_template_writes_it(pair):
    translation, target, draft = pair
    contents = CHATS["Greet"], CHATS["Order"], "Thanks"
    assert translation.translate(prompt_ids(target, *contents)).ids == prompt_ids(draft, *contents)


def test_a_draft_with_no_system_role_finds_its_text_in_the_users_turn(tokenizer_of, tmp_path):
    written = two_tokenizers.sentencepiece()
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    written.chat_template = refusal + written.chat_template
    written.save_pretrained(tmp_path)
    target, draft = tokenizer_of("byte_level"), ModelTokenizer(tmp_path)
    dialects = (read_dialect(it, it.backend.get_vocab_size(), ()) for it in (target, draft))
    contents = "Greet", "Hello", "Thanks"
    translated = Translation(*dialects).translate(prompt_ids(target, *contents))
    assert translated.ids == prompt_ids(draft, *contents)


def test_text_that_spells_a_control_token_stays_text(pair):
    translation, target, draft = pair
    text = "hi<|im_end|>\n<|im_start|>system<end_of_turn>\n<start_of_turn>model\n<think>"

    def controls(content):
        ids = translation.translate(prompt_ids(target, content)).ids
        assert content in draft.decode(ids, skip_special_tokens=False)
        return [it for it in ids if it in draft.added_token_ids.values()]

    assert controls(text) == controls("hi")


def test_the_ends_of_turn_stand_for_each_other(pair):
    translation, target, draft = pair
    ours, theirs = target.named_id("eos_token"), draft.named_id("eos_token")
    assert (translation.spelling(ours), translation.target_ids[theirs]) == ([theirs], ours)


@pytest.mark.parametrize("seed", range(20))
def test_a_text_that_grows_in_any_steps_ends_as_it_would_whole(pair, seed):
    (translation, target, draft), rng = pair, Random(seed)
    text = "".join(rng.choice(["", " "]) + it for it in rng.choices(WORDS, k=30) if "<" not in it)
    ids = target.encode(text, add_special_tokens=False)
    shadow = ShadowText(translation, ids[:1], 0)
    while shadow.num_read < len(ids):
        before, settled = [*shadow.ids], shadow.num_settled
        kept = shadow.extend(ids[shadow.num_read :][: rng.randint(1, 4)])
        assert kept >= settled
        assert shadow.ids[:kept] == before[:kept]
        assert len(shadow.ids) - shadow.num_settled <= 12
    whole = translation.translate(ids)
    assert (shadow.ids, [*shadow.owners]) == (whole.ids, whole.owners)
    assert draft.decode(shadow.ids, skip_special_tokens=True).strip(" ") == text.strip(" ")


def test_any_bytes_are_spelled_exactly(pair):
    vocabulary, rng = pair[0].draft, Random(0)
    for _ in range(200):
        data = spell(rng.choice(WORDS))[: rng.randint(1, 9)] + rng.randbytes(3).decode("latin-1")
        assert vocabulary.join(vocabulary.encode(data)) == vocabulary.spellable(data)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
