"""Where a draft's source becomes a drafter: read, load beside the target, attach to its pools."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from srt.args.server_args import ServerArgs
from srt.backends.base import AttentionBackend
from srt.errors import LaunchError
from srt.managers.worker.headroom import tree_slots
from srt.managers.worker.load_translation import load_translation
from srt.model_executor.runner import ModelRunner
from srt.model_executor.state_pool import StatePool
from srt.models.config import ModelConfig
from srt.models.decoder import Decoder
from srt.models.heads.base import Tensors
from srt.models.heads.dflash import DFlashHead
from srt.models.interface import Model
from srt.speculative.drafters.base import Drafter
from srt.speculative.drafters.block.block_model import BlockModel
from srt.speculative.drafters.block.drafter import BlockDrafter
from srt.speculative.drafters.model.draft_model import DraftModel
from srt.speculative.drafters.model.drafter import ModelDrafter
from srt.speculative.drafters.model.features import FeatureStore
from srt.speculative.drafters.model.loader import DraftLoader
from srt.speculative.drafters.model.served_head import ServedHead
from srt.speculative.drafters.model.source import DraftSource
from srt.speculative.drafters.model.vocabulary import ForeignVocabulary
from srt.speculative.drafters.translation.boundary import Boundaries
from srt.speculative.drafters.translation.drafter import TranslatedDrafter
from srt.speculative.drafters.translation.shadows import ShadowSettings
from srt.speculative.planner.constants import TOPKS
from srt.speculative.planner.cost import CostModel

logger = logging.getLogger(__name__)


class NewRunner(Protocol):
    def __call__(
        self,
        model: Model,
        num_slots: int,
        states: StatePool,
        max_requests: int,
        *,
        lender: ModelRunner | None = None,
    ) -> ModelRunner:
        """Allocates its caches, and turns on its graphs."""


@dataclass(frozen=True)
class Draft:
    name: str
    runner: ModelRunner  # whose passes are timed
    new_drafter: Callable[[CostModel | None], Drafter]  # a fixed tree has no costs
    quantization: str
    served_head: ServedHead | None
    source: DraftSource


class DraftBuilder:
    """Call `load`, and then `attach`. Only rank 0 has one, so it must run no collective."""

    _target: Decoder
    _model: Model

    def __init__(
        self,
        args: ServerArgs,
        source: DraftSource,
        target: ModelConfig,
        backend: AttentionBackend,
        positions: int,
    ) -> None:
        """Quick, so that a bad head is refused before the target loads."""
        self.source, self._args = source, args
        quantization = args.speculative_draft_model_quantization
        self._loader = loader = DraftLoader(source, target, backend, positions, quantization)
        if (args.speculative_eagle_topk or TOPKS[-1]) > loader.vocab_size:
            raise LaunchError(
                f"The draft has {loader.vocab_size} tokens, too few for --speculative-eagle-topk."
            )
        if source.model.max_positions < (context := args.context_length or target.max_positions):
            logger.info(
                "The draft knows %d positions of the target's %d. It drafts past them too, but "
                "may guess worse there.",
                *(source.model.max_positions, context),
            )
        self._weights = loader.read_weights()
        self._max_length = min(context, source.model.max_positions)
        self._translation = None
        if source.is_foreign:
            self._translation = load_translation(target, source.model, args)
            logger.info("The draft has another tokenizer, so its trees are respelled")

    def load(self, target: Decoder) -> None:
        weights, self._weights = self._weights, {}
        self._target, self._model = target, self._loader.load(weights, target)

    def attach(
        self,
        target: ModelRunner,
        states: StatePool,
        features: FeatureStore | None,
        new_runner: NewRunner,
    ) -> Draft:
        source, head, loader, decoder = self.source, self.source.head, self._loader, self._target
        running = self._args.max_running_requests
        drafting = min(running, states.max_requests) if states.num_states else running
        lender = target if head and not head.has_kv else None
        num_slots = source.own_slots(self._args) or target.num_slots
        runner = new_runner(self._model, num_slots, states, drafting, lender=lender)
        name = source.head_folder or source.model.name
        if isinstance(self._model, DFlashHead) and features:
            blocks = self._block_drafter_factory(BlockModel(runner, features, running))
            return Draft(name, runner, blocks, loader.quantization, None, source)
        foreign = None
        if translation := self._translation:
            foreign = ForeignVocabulary(translation.target_ids, translation.first_ids())
        model = DraftModel(runner, features, running, loader.vocab_size, foreign)

        def adopt(weights: Tensors) -> None:
            model.replace_model(loader.build(weights, decoder))

        served = None
        if head and features:
            served = ServedHead(
                head, source.model, target, features, loader.read_weights, adopt, translation
            )
        return Draft(
            name,
            runner,
            self._drafter_factory(model, has_features=features is not None),
            loader.quantization,
            served,
            source,
        )

    def _block_drafter_factory(self, model: BlockModel) -> Callable[[CostModel | None], Drafter]:
        if (steps := self._args.speculative_num_steps or 0) > model.trained_steps:
            logger.warning(
                "The head was trained to draft %d tokens at once, and may guess worse with %d",
                *(model.trained_steps, steps),
            )
        return partial(BlockDrafter, model)

    def _drafter_factory(
        self, model: DraftModel, has_features: bool
    ) -> Callable[[CostModel | None], Drafter]:
        if self._translation is None:
            return lambda costs: ModelDrafter(model, costs)
        num_slots, boundaries = model.runner.num_slots, Boundaries(self._translation)
        max_length = min(self._max_length, num_slots - tree_slots(self._args))
        caches_prefixes = not self._args.disable_radix_cache
        settings = ShadowSettings(num_slots, max_length, has_features, caches_prefixes)
        return lambda costs: TranslatedDrafter(ModelDrafter(model, costs), boundaries, settings)
