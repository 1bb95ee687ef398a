"""`--speculative-algorithm auto`: the ways to speculate that are at hand, the best first."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from srt.args.server_args import OFF, SERVER_FLAGS, ServerArgs
from srt.args.values import flag_names
from srt.errors import LaunchError
from srt.models.config import ModelConfig
from srt.models.heads.catalog import SHIPPED_HEADS, stock_heads, trained_head
from srt.models.small_models import MIN_WEIGHT_RATIO, small_models
from srt.speculative.drafters.model.source import (
    DraftSource,
    find_draft,
    has_tokenizer,
    learned_folder,
)
from srt.weights.pinned import Pin, Unasked

logger = logging.getLogger(__name__)

_MODEL_FLAGS = ("speculative_draft_", "speculative_online_")
_HEAD_REASONS = {
    "earlier": "which you trained for this model",
    "built-in": "which comes with its checkpoint",
    "assistant": "which is this model's assistant",
    "shipped": "which is shipped for this model",
    "published": "which is published for this model",
}


class Option(NamedTuple):
    algorithm: str | None
    path: str | None
    name: str
    reason: str


class Choice(msgspec.Struct, frozen=True):
    """An option whose files are at hand, and how the search came to it."""

    place: int  # among the options
    option: Option
    draft: DraftSource | None = None
    passed_over: tuple[str, ...] = ()
    downloaded: tuple[str, ...] = ()

    def resolve(self, args: ServerArgs) -> ServerArgs:
        """As if the user had named it."""
        algorithm, path, *_ = self.option
        return replace(args, speculative_algorithm=algorithm, speculative_draft_model_path=path)

    def without(self, fault: str) -> "Choice":
        """Where the search goes on from."""
        note = f"{self.option.name}. {fault.rstrip('.')}."
        return replace(self, draft=None, passed_over=(*self.passed_over, note))

    def describe(self, args: ServerArgs) -> str:
        algorithm, _, name, reason = self.option
        chosen = f"{algorithm} with {name}, {reason}" if self.draft else name + reason
        parts = [f"Auto chose {chosen}."]
        if self.draft and args.speculative_num_draft_tokens is None:  # a fixed tree takes none
            parts += ["N-grams run beside it."]
        parts += [f"Passed over {it}" for it in self.passed_over]
        parts += [f"Downloaded {' and '.join(self.downloaded) or 'nothing'}."]
        parts += [f"--speculative-algorithm {OFF} turns speculation off."] if algorithm else []
        return " ".join(parts)


class _NotCached(BaseException):
    """It must pass the handlers that go on to the next option."""


def cached_choice(args: ServerArgs, target: ModelConfig) -> Choice | None:
    """None if the first choice takes a download. Only the worker knows if there is room for it."""

    def stop(_: Pin) -> None:
        raise _NotCached

    with suppress(_NotCached):
        return next_choice(args, target, Unasked(stop))
    return None


def next_choice(
    args: ServerArgs,
    target: ModelConfig,
    hub: Unasked,
    last: Choice | None = None,
    may_draft: bool = True,
) -> Choice:
    """The first option after `last` whose files can be had, and fit the target."""
    start = last.place + 1 if last else 0
    for place, option in islice(enumerate(_options(args, target)), start, None):
        if option.path and not may_draft:
            continue
        last = replace(last, place=place, option=option) if last else Choice(place, option)
        try:
            if option.algorithm == "STANDALONE" and not has_tokenizer(target):
                raise LaunchError("The model has no tokenizer.json to compare with the draft's.")
            with hub.in_force():
                draft = find_draft(last.resolve(args), target) if option.algorithm else None
        except Exception as error:  # a damaged file can raise anything
            last = last.without(describe_fault(error))
        else:
            fetched = dict.fromkeys([*last.downloaded, *map(str, hub.downloaded)])
            return replace(last, draft=draft, downloaded=tuple(fetched))
    notes = "".join(f" Passed over {it}" for it in (last.passed_over if last else ()))
    raise LaunchError(
        f"{flag_names(*model_flags(args))} needs a draft model, and none is at hand for "
        f"{target.name}.{notes} Give --speculative-draft-model-path, or run `alula train`."
    )


def is_binding(choice: Choice, args: ServerArgs) -> bool:
    """Whether it fails as loudly as if it had been named: flags rule out the later options."""
    if choice.draft:
        return bool(model_flags(args))
    return choice.option.algorithm is None or bool(_given_flags(args))


def describe_fault(error: Exception) -> str:
    """In a line. One that nobody foresaw is also logged in full, for a report."""
    text = str(error).strip().partition("\n")[0]
    if isinstance(error, LaunchError):
        return text
    logger.error("A drafter failed at launch, so the next choice is taken", exc_info=error)
    return f"{type(error).__name__}: {text}"


def _options(args: ServerArgs, target: ModelConfig) -> Iterator[Option]:
    if learned := learned_folder(args, target):
        yield Option("EAGLE", None, f"the head in {learned}", "which it learned there")
        return
    heads = [*filter(None, [trained_head(target)]), *stock_heads(target)]
    for head in heads:
        shown = "its MTP head" if head.origin == "built-in" else f"the head {head.name}"
        shown = shown.replace(f"{SHIPPED_HEADS}/", "")
        yield Option("EAGLE", head.name, shown, _HEAD_REASONS[head.origin])
    no_head = f"no head is {'at hand' if heads else 'known'} for this model"
    for pin in (small := small_models(target)):
        yield Option("STANDALONE", pin.name, pin.name, f"since {no_head}")
    if model_flags(args):
        return
    cheap = "" if small else f", and no small model has under 1/{MIN_WEIGHT_RATIO} of its weights"
    yield Option("NGRAM", None, "n-grams", f" alone, since {no_head}{cheap}")
    yield Option(None, None, "plain decoding", "")  # only a fault leads here


def _given_flags(args: ServerArgs) -> list[str]:
    """Those for speculation, apart from the algorithm."""
    defaults = ServerArgs(
        model_path=args.model_path, speculative_algorithm=args.speculative_algorithm
    )
    names = (name for name in SERVER_FLAGS if name.startswith("speculative_"))
    return [name for name in names if getattr(args, name) != getattr(defaults, name)]


def model_flags(args: ServerArgs) -> list[str]:
    """Those that are given, and have no meaning without a draft model."""
    return [name for name in _given_flags(args) if name.startswith(_MODEL_FLAGS)]
