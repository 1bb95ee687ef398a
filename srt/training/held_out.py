"""Scores heads of any kind on the same held-out texts, against the same choices of the target."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from srt.backends.cpu.threads import threads_for_pytorch
from srt.model_executor.device import Device
from srt.models.config import ModelConfig
from srt.models.heads.base import Tensors
from srt.models.heads.configs import HeadConfig
from srt.models.heads.folder import read_head_config
from srt.models.heads.formats.graft import GraftConfig
from srt.training.data_generator import DataGenerator
from srt.training.examples import ANSWER_WEIGHT, Example, ExampleFolder, steps_of
from srt.training.fit import split_examples
from srt.training.siblings import translation_for
from srt.training.starts import Start
from srt.training.trainer import Agreement
from srt.training.trainers import trainer_class

CHAIN_DEPTH = 4  # the deepest that every kind is evaluated at
_MAX_TOKENS = 8000  # which know an acceptance to half a point
_MIN_ANSWER_TOKENS = 500  # with fewer, as after a short run, prompts count too


class HeldOut:
    def __init__(
        self,
        folder: ExampleFolder,
        feature_layers: tuple[int, ...],
        target: ModelConfig,
        device: Device,
        quantization: str | None,
    ) -> None:
        """`feature_layers` and `quantization` are those that the examples were recorded with."""
        _, numbers = split_examples(folder.numbers())
        examples = next(steps_of(folder.load(numbers), _MAX_TOKENS), [])
        if _answer_tokens(examples) < _MIN_ANSWER_TOKENS:
            examples = [replace(it, weights=(it.weights > 0) * ANSWER_WEIGHT) for it in examples]
        self.tokens = _answer_tokens(examples)
        self._examples, self._feature_layers = examples, feature_layers
        self._target, self._device, self._quantization = target, device, quantization

    def tokens_a_round(self, folder: Path) -> float:
        """Of the target's, from a chain of drafts. A head that cannot load raises LaunchError."""
        head, model = read_head_config(folder, self._target)
        trainer_class(head.kind)  # refuses a format that has none, before its weights are read
        return self._score(head, model, head.read_weights(folder, model))

    def of_small_model(self, model: ModelConfig) -> float:
        """Likewise, as the graft that changes nothing."""
        head = GraftConfig.untrained(self._target, model)
        return self._score(head, model, head.untrained_tensors(model))

    def _score(self, head: HeadConfig, model: ModelConfig, tensors: Tensors) -> float:
        if not self._examples:
            return 1.0
        new_trainer, target = trainer_class(head.kind), self._target
        translation = translation_for(head, model, target)
        examples = self._with_features(head.feature_layers)
        with threads_for_pytorch():
            trainer = new_trainer(head, model, target, examples, self._device.torch, translation)
            found = trainer.agreement(trainer.start_from(tensors), examples)
        return Agreement(found.hits[:CHAIN_DEPTH], found.tokens[:CHAIN_DEPTH]).chain_length

    def _with_features(self, layers: tuple[int, ...]) -> list[Example]:
        if layers == self._feature_layers:
            return self._examples
        starts = (Start(it.token_ids.tolist(), it.weights.tolist()) for it in self._examples)
        generator = DataGenerator(self._target, layers, self._device, self._quantization)
        with closing(generator):
            again = dict(generator.generate(enumerate(starts)))
        return [replace(it, features=again[i].features) for i, it in enumerate(self._examples)]


def _answer_tokens(examples: list[Example]) -> int:
    """A head has no guess to follow a text's first token."""
    return sum(int((it.weights[1:] == ANSWER_WEIGHT).sum()) for it in examples)
