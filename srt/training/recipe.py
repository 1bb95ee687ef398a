"""From a target's name to a head on disk: generate examples, then learn from them."""

import hashlib
import random
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import torch
from msgspec.structs import replace
from tqdm import tqdm

from srt.backends.cpu.threads import threads_for_pytorch
from srt.errors import LaunchError
from srt.model_executor.device import open_device
from srt.models.config import ModelConfig, load_model_config
from srt.models.heads.base import Tensors
from srt.models.heads.catalog import data_folder
from srt.models.heads.configs import TrainedFor
from srt.models.heads.formats.mtp import why_no_head
from srt.training.data_generator import DataGenerator
from srt.training.default_head import settle_default
from srt.training.examples import steps_of
from srt.training.fit import Fit, split_examples
from srt.training.held_out import HeldOut
from srt.training.output_folder import WORK, OutputFolder
from srt.training.run_state import RunState, kind_of_run
from srt.training.siblings import default_sibling, translation_for
from srt.training.starts import MAX_TOKENS, Start, Starts
from srt.training.stopwatch import Stopwatch
from srt.training.trainers import trainer_class

_SHARE_FOR_THE_END = 0.02  # of the time, for the last evaluation and saving
_SAMPLE_TOKENS = 12_000  # that the scales of features are taken from
_MIN_FREE_DISK = 2 << 30


def train_head(args: Namespace) -> None:
    """`args` holds the flags of `alula train`."""
    try:
        _Run(args).train()
    except torch.OutOfMemoryError as error:
        raise LaunchError(
            f"Training for {args.model_path} does not fit in the device's memory. Close other "
            "programs, or use --device cpu. The same command then goes on."
        ) from error


class _Run:
    def __init__(self, args: Namespace) -> None:
        self._device = open_device(args.device)
        target = load_model_config(args.model_path)
        args.kind, sibling, revision = _what_to_train(args, target)
        self._args, self._trainer_class = args, trainer_class(args.kind)
        trained_for = TrainedFor.of(target)
        self._head, self._model = self._trainer_class.plan(trained_for, target, sibling)
        if revision:
            self._head = replace(self._head, sibling_revision=revision)
        self._translation = translation_for(self._head, self._model, target)
        self._since_download = Stopwatch()
        self._starts = Starts(target, args.data)
        self._starts.check()
        self._target = replace(target, eos_token_ids=self._starts.end_token_ids)
        made_from = {
            "--model-path": trained_for.fingerprint,
            "--kind": args.kind,
            "--sibling": sibling.fingerprint if sibling else None,
            "--quantization": args.quantization,
            "--data": _digest(args.data) if args.data else None,
        }
        self._output = OutputFolder(_output_path(args, target, args.kind), made_from)

    def train(self) -> None:
        seconds = 60 * self._args.minutes
        with closing(self._output.open_run()) as state:
            self._generate_examples(state, seconds * self._trainer_class.generation_share)
            left = seconds * (1 - _SHARE_FOR_THE_END) - state.progress.writing_seconds
            with threads_for_pytorch():
                tensors = self._learn(state, max(left, 1e-3))
            head, target = self._head, self._target
            held_out = HeldOut(
                state.examples, head.feature_layers, target, self._device, self._args.quantization
            )
            settle_default(
                target, self._output, held_out, lambda at: head.write(at, self._model, tensors)
            )

    def _generate_examples(self, state: RunState, seconds: float) -> None:
        args, starts, written = self._args, self._starts, {*state.examples.numbers()}
        clock = Stopwatch(state.progress.writing_seconds + self._since_download())
        # The rest is for the texts under way, for checkpoints and for other programs.
        free = shutil.disk_usage(state.folder).free
        if free < _MIN_FREE_DISK:
            raise LaunchError(f"The disk of {state.folder} has under 2 GiB free.")

        def missing() -> Iterator[tuple[int, Start]]:
            return (it for it in enumerate(islice(starts, args.examples)) if it[0] not in written)

        def must_stop() -> bool:
            if shutil.disk_usage(state.folder).free < free / 2:
                tqdm.write("The examples have taken half of the free disk. Going on with these.")
                return True
            return clock() >= seconds

        if clock() >= seconds or next(missing(), None) is None:
            return
        starts.cut_short, tokens, saved_at = 0, 0, clock()
        generator = DataGenerator(
            self._target, self._head.feature_layers, self._device, args.quantization
        )
        layout = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
        total, initial = int(seconds) + 1, int(min(clock(), seconds))
        bar = tqdm(desc="Writing examples", total=total, initial=initial, bar_format=layout)
        with closing(generator), bar:
            for number, example in generator.generate(missing(), must_stop, starts.opening):
                if example.weights[1:].any():
                    state.examples.save(number, example)
                    tokens += example.loss_tokens
                state.progress.writing_seconds = clock()
                if clock() > saved_at + 2:
                    state.save()
                    saved_at = clock()
                    bar.set_postfix_str(f"{tokens:,} new tokens", refresh=False)
                    bar.update(int(min(clock(), seconds)) - bar.n)
        state.save()
        if starts.cut_short:
            print(f"{starts.cut_short} records were cut to their first {MAX_TOKENS} tokens.")
        if args.data and clock() >= seconds:
            print(f"Time ran out before the end of {args.data}. More --minutes would use more.")

    def _learn(self, state: RunState, seconds: float) -> Tensors:
        clock, load = Stopwatch(state.progress.learning_seconds), state.examples.load
        learned, held_out = split_examples(state.examples.numbers())
        if not learned:
            raise LaunchError(
                f"There are too few examples ({len(held_out)}) to learn from some and hold others "
                "out. Give more --minutes, or more --data."
            )
        print(f"Learning from {len(learned):,} examples, with {len(held_out)} held out.")
        torch.manual_seed(0)
        random.seed(0)
        samples = next(steps_of(load(learned), _SAMPLE_TOKENS))
        trainer = self._trainer_class(
            self._head, self._model, self._target, samples, self._device.torch, self._translation
        )
        fit = Fit(trainer, trainer.initial_tensors(samples, load(learned)), state)
        del samples
        print(f"In the end: {fit.run(clock, seconds, self._args.epochs or trainer.max_epochs)}")
        self._head = trainer.head  # which may have chosen its vocabulary
        return trainer.finish(fit.optimizer.parameters, load(held_out))


def _what_to_train(
    args: Namespace, target: ModelConfig
) -> tuple[str, ModelConfig | None, str | None]:
    """The kind, and a graft's sibling with its revision."""
    if args.sibling:
        return "graft", load_model_config(args.sibling), None
    if args.kind not in (None, "graft"):
        return args.kind, None, None
    if args.kind is None and not why_no_head(target):
        return "mtp", None, None
    # The same command goes on with its run, also if that began with no small model at hand.
    begun = _output_path(args, target, "eagle3")
    if args.kind is None and kind_of_run(begun / WORK) == "eagle3":
        print(f"Going on with the run of --kind eagle3 in {begun}.")
        return "eagle3", None, None
    if found := default_sibling(target):
        print(f"Training a graft on {found[0].name}. --sibling names another small model.")
        return "graft", *found
    if args.kind:
        raise LaunchError(
            f"--kind graft needs --sibling: no small model is at hand for {target.name}."
        )
    return "eagle3", None, None


def _output_path(args: Namespace, target: ModelConfig, kind: str) -> Path:
    return args.output or data_folder() / "heads" / f"{Path(target.name).name}-{kind}"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
