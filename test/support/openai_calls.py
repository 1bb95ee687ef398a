"""Requests through the official client, greedy unless told otherwise."""

from support.server import SMALL_MODEL


def user(content):
    return [{"role": "user", "content": content}]


def chat(server, messages, **options):
    options = {"temperature": 0} | options
    return server.client.chat.completions.create(model=SMALL_MODEL, messages=messages, **options)


def complete(server, prompt, **options):
    options = {"temperature": 0} | options
    return server.client.completions.create(model=SMALL_MODEL, prompt=prompt, **options)


def either_way(ask, *arguments, **options):
    """The reply of `chat` or `complete`, once it has proved the same with no speculation."""
    extras = options.pop("extra_body", {})
    reply = ask(*arguments, **options, extra_body=extras)
    plain = ask(*arguments, **options, extra_body=extras | {"speculation": False})
    assert comparable(reply) == comparable(plain)
    assert reply.usage.total_tokens == plain.usage.total_tokens
    return reply


def comparable(reply):
    """The choices, less the ids of calls, which are random."""
    ids = {"message": {"tool_calls": {"__all__": {"id"}}}}
    return [choice.model_dump(exclude=ids) for choice in reply.choices]
