"""Pairs of tiny models that say the same things in different tokens.

`write_reciter` trains one to know a few chats by heart, each in its own tokenizer and template. It
is right only where it sees a chat just as it learned it.
"""

import json

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from support.tiny_models import write_edited_copy

CHATS = {
    "Greet": "Hello 👋 world! 你好、世界。 Lighthouse keeper 🧑‍🚀 waves; 2048 ships.\n\nBye",
    "Think": "<think>\n東京 is east 🗼, so 12345 km.\n</think>\nこんにちは, photosynthesis rules",
    "Order": '{"name": "寿司 🍣", "count": 1250, "note": "fresh from the harbour 🌊"}',
}
_LLAMA3_WORDS = (
    r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_GEMMA = (
    "<bos>{% for m in messages %}<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n"
    "{{ m.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def byte_level():
    """As Llama 3's: it joins digits, and signs with newlines. Merges stop inside characters."""
    tokenizer = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(_LLAMA3_WORDS), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=350, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*CHATS.values(), *["2048 1250.\n\n"] * 3], trainer)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=_CHATML
    )


def sentencepiece():
    """As Llama 2's: a space before the text, whole words and characters, and bytes for the rest."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    words = "Hello world Lighthouse keeper photosynthesis harbour fresh ships 你好 世界 東京 寿 🍣"
    learner.train_from_iterator([words], trainers.BpeTrainer(show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab, merges = {it: at for at, it in enumerate(pieces)}, [*map(tuple, learned["merges"])]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.add_special_tokens(["<unk>", "<bos>", "<start_of_turn>", "<end_of_turn>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end_of_turn>", chat_template=_GEMMA
    )


def chat_ids(tokenizer, question):
    """The prompt, and the answer with its end of turn."""
    asked = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    whole = prompt + CHATS[question] + tokenizer.eos_token
    prompt_ids, ids = (tokenizer.backend_tokenizer.encode(it).ids for it in (prompt, whole))
    return prompt_ids, ids[len(prompt_ids) :]


def write_reciter(folder, tokenizer):
    """Its vocabulary is padded."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = LlamaConfig(
        **sizes,
        num_attention_heads=2,
        vocab_size=len(tokenizer) + 7,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = AutoModelForCausalLM.from_config(config)
    chats = [chat_ids(tokenizer, it) for it in CHATS]
    labels = [torch.tensor([-100] * len(prompt) + answer) for prompt, answer in chats]
    texts = [torch.tensor(prompt + answer) for prompt, answer in chats]
    pad = torch.nn.utils.rnn.pad_sequence
    batch = {"input_ids": pad(texts, True), "labels": pad(labels, True, -100)}
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for _ in range(400):
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        if loss < 0.01:
            break
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_renumbered_copy(source, folder):
    """One of `write_model`'s with the ids of its bytes reversed, which is as good a draft as it."""

    def reverse(model):
        for table in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
            table[2:258] = table[2:258].flip(0)

    path = write_edited_copy(source, folder, reverse) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {piece: 259 - it for piece, it in vocab.items() if 2 <= it < 258}
    path.write_text(json.dumps(tokenizer))
    return folder
