"""A tiny target and a sibling that cut the same letters otherwise, each with its own template."""

import json
import random
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.tiny_models import CHAT_TEMPLATE, EOS, START, write_edited_copy, write_model

# The last is a newline. The messages that a template is probed with have an underscore.
LETTERS = [*string.ascii_lowercase.replace("j", "_"), "Ċ"]
TARGET_PIECES = [EOS, START, *LETTERS, "ab", "cd", "cde", "xy"]
SIBLING_PIECES = ["gh", "bk", "xy", "mn", "uv", "cd", *reversed(LETTERS), "<|bos|>", "<|stop|>"]
SIBLING_TEMPLATE = (
    "<|bos|>hello\n{% for message in messages %}{{ message.role[0] }}\n{{ message.content }}"
    "<|stop|>{% endfor %}{% if add_generation_prompt %}a\n{% endif %}"
)


def write_target(folder, **config):
    write_model(folder, vocab_size=len(TARGET_PIECES), eos_token_id=None, **config)
    return _write_tokenizer(folder, TARGET_PIECES, EOS, CHAT_TEMPLATE)


def write_sibling(folder):
    write_model(folder, vocab_size=len(SIBLING_PIECES), eos_token_id=None, seed=9)
    return _write_tokenizer(folder, SIBLING_PIECES, "<|stop|>", SIBLING_TEMPLATE)


def write_renumbered_copy(model, folder):
    """Of a model with the target's tokenizer. It guesses the same, under other ids."""

    def reverse(transformer):
        for matrix in (transformer.get_input_embeddings(), transformer.get_output_embeddings()):
            matrix.weight.copy_(matrix.weight.flip(0))

    write_edited_copy(model, folder, reverse)
    return _write_tokenizer(folder, TARGET_PIECES[::-1], EOS, CHAT_TEMPLATE)


def write_texts(path, count, length):
    words = [*TARGET_PIECES[2:28], *TARGET_PIECES[-4:], *SIBLING_PIECES[:5]]
    texts = ("".join(random.Random(seed).choices(words, k=length)) for seed in range(count))
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return path


def _write_tokenizer(folder, pieces, end, template):
    controls = [it for it in pieces if it.startswith("<")]
    merges = [(it[:-1], it[-1]) for it in sorted(pieces) if len(it) > 1 and it not in controls]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(controls)
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=end, chat_template=template
    )
    wrapped.save_pretrained(folder)
    return folder
