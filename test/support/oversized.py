"""Small or cheap requests that would cost the server gigabytes or many seconds."""

import json

CHAT = "/v1/chat/completions"


def _repeated(field, item, count):
    return b'{"%s": [%s%s]}' % (field, (item + b",") * (count - 1), item)


def _chat(content="Hi", **fields):
    return {"messages": [{"role": "user", "content": content}]} | fields


def _called_with(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


def _many_logprobs():
    sampling = {"n": 128, "max_new_tokens": 8000}
    asked = {"return_logprob": True, "top_logprobs_num": 64, "token_ids_logprob": [*range(256)]}
    return {"text": ["a"] * 8, "sampling_params": sampling} | asked


# A name to its path, the field that the refusal names, and what makes its body.
OVERSIZED = {
    "8M tokens to count": ("/tokenize", "prompt", lambda: {"prompt": "1 " * 4_000_000}),
    "1M tokens to count": ("/tokenize", "prompt", lambda: {"prompt": "1 " * 530_000}),
    "texts to count": ("/tokenize", "prompt", lambda: {"prompt": ["1 " * 1000] * 1000}),
    "emoji to count": ("/tokenize", "prompt", lambda: {"prompt": "🦜" * 1_000_000}),
    "empty lists": ("/generate", "body", lambda: _repeated(b"input_ids", b"[]", 31 * 2**20 // 3)),
    "objects": (CHAT, "body", lambda: _repeated(b"messages", b'{"a":1}', 4_000_000)),
    "16M ids": ("/generate", "body", lambda: _repeated(b"input_ids", b"1", 16_000_000)),
    "1M ids": ("/generate", "input_ids", lambda: _repeated(b"input_ids", b"1000", 2**20)),
    "long numbers": ("/generate", "body", lambda: _repeated(b"input_ids", b"1" * 4000, 8000)),
    "a batch of texts": ("/v1/completions", "prompt", lambda: {"prompt": ["1 " * 8000] * 1024}),
    "a wide string": (CHAT, "body", lambda: _chat("a" * 30 * 2**20 + "🦜")),
    "wide messages": (
        CHAT,
        "messages",
        lambda: {"messages": _chat("a" * 2**20 + "🦜")["messages"] * 30},
    ),
    "lists in arguments": (CHAT, "messages", lambda: _called_with(f'{{"a":[{"[]," * 10**6}1]}}')),
    "lists in a schema": (
        CHAT,
        "json_schema",
        lambda: _chat(
            json_schema=f'{{"a":[{"[]," * 5 * 10**6}1]}}', tools=[{"function": {"name": "f"}}]
        ),
    ),
    "logprobs": ("/generate", "max_new_tokens", _many_logprobs),
}


def oversized_request(name):
    """Its path, the field that is at fault, and its body as bytes."""
    path, field, make = OVERSIZED[name]
    body = make()
    return path, field, body if isinstance(body, bytes) else json.dumps(body).encode()
