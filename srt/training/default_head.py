"""After training: stores the new head, and leaves the best one known as the target's default."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from srt.errors import LaunchError
from srt.models.config import ModelConfig
from srt.models.heads.catalog import (
    BLOCK_DRAFTERS,
    KnownHead,
    forget_head,
    remember_head,
    stock_head,
    trained_head,
)
from srt.training.held_out import CHAIN_DEPTH, HeldOut
from srt.training.output_folder import OutputFolder
from srt.training.siblings import default_sibling

Scores = dict[KnownHead, float]

_TIE = 0.01  # scores this near to each other differ by chance


def settle_default(
    target: ModelConfig, output: OutputFolder, held_out: HeldOut, write: Callable[[Path], None]
) -> None:
    """`write` puts the new head into a folder."""
    trained, stock = trained_head(target), stock_head(target)
    if trained is None:  # or a note that names the emptied --output would adopt the new head
        forget_head(target)
    write(folder := output.place_for_new_head())
    rivals = [it for it in (trained, stock) if it and _can_be_scored(it)]
    scores = _score(rivals, held_out)
    # With no head at hand, a server drafts with a small model as it is.
    if stock is None or (stock in rivals and stock not in scores):
        small = _score_small_model(target, held_out)
        stock, scores = next(iter(small), stock), scores | small
    default = trained or stock
    scores = _score_and_place(output, folder, held_out, rivals, scores)
    [new] = (head for head in scores if head.origin == "new")
    print(f"Wrote the head to {new.name}. Keep {output.work} to train on with more --minutes.")

    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    tied = [it for it in ranked if _keeps_up(scores[it], scores[ranked[0]])]
    lasting = [it for it in tied if it.name != str(output.runner_up.resolve())]
    best = next((it for it in lasting if default and it.name == default.name), lasting[0])
    if best == stock:
        forget_head(target)
    if default and not _can_be_scored(default):
        is_default = False
        print(f"{default.name} stays the default. Compare the two with `alula bench`.")
    else:
        is_default = best == stock or remember_head(target, Path(best.name))
    if len(ranked) > 1:
        print(f"Tokens a round with {CHAIN_DEPTH} drafts, on {held_out.tokens:,} held-out tokens:")
        for head in ranked:
            print(f"  {scores[head]:.3f}  the {_title(head)}, {head.name}")
    if is_default:
        verb = "stays" if best == default else "becomes"
        reason = f", since no other is over {_TIE:.0%} better" if len(ranked) > 1 else ""
        print(f"The {_title(best)} {verb} the default{reason}.")
    for head in ranked:
        is_small = head.origin == "small"
        words = ["launch_server", "--model-path", target.name, "--speculative-algorithm"]
        words += ["STANDALONE" if is_small else "EAGLE"]
        if head != best or not is_default or is_small:
            words += ["--speculative-draft-model-path", head.name]
        print(f"This serves with the {_title(head)}: {shlex.join(words)}")


def _score_and_place(
    output: OutputFolder, folder: Path, held_out: HeldOut, rivals: list[KnownHead], scores: Scores
) -> Scores:
    """Of the new head in `folder` and an earlier one in --output, the worse is the runner-up.
    A tie goes to the new one, which has learned from more."""
    earlier = KnownHead("earlier", str(output.path.resolve()))
    new = KnownHead("new", str(folder.resolve()))

    is_second = folder != output.path
    if is_second and earlier not in rivals:
        scores = scores | _score([earlier], held_out)
    scores[new] = held_out.tokens_a_round(folder) if scores else 0
    if is_second and _keeps_up(scores[new], scores.get(earlier, 0)):
        output.swap_heads()
        moved = {new: replace(new, name=earlier.name), earlier: replace(earlier, name=new.name)}
        return {moved.get(head, head): score for head, score in scores.items()}
    return scores


def _can_be_scored(head: KnownHead) -> bool:
    """An assistant reads the target's KV, which examples do not hold. No trainer drafts blocks."""
    return head.origin != "assistant" and head.name not in BLOCK_DRAFTERS.values()


def _score_small_model(target: ModelConfig, held_out: HeldOut) -> Scores:
    if not (found := default_sibling(target)):
        return {}
    model, _ = found
    print(f"Comparing with the untrained small model, {model.name}.")
    with _passing_over():
        return {KnownHead("small", model.name): held_out.of_small_model(model)}
    return {}


def _title(head: KnownHead) -> str:
    return "small model" if head.origin == "small" else f"{head.origin} head"


def _keeps_up(score: float, other: float) -> bool:
    return score * (1 + _TIE) >= other


def _score(heads: list[KnownHead], held_out: HeldOut) -> Scores:
    scores = {}
    for head in heads:
        print(f"Comparing with the {head.origin} head, {head.name}.")
        with _passing_over():
            scores[head] = held_out.tokens_a_round(head.fetch())
    return scores


@contextmanager
def _passing_over() -> Iterator[None]:
    try:
        yield
    except LaunchError as error:
        print(f"That one is passed over, since it cannot be scored. {error}")
