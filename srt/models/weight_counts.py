"""How many weights a decoder has, and how many of them a token meets. It needs no PyTorch."""

from math import prod

from srt.layers.experts import Experts
from srt.layers.layer import Layer
from srt.models.config import ModelConfig
from srt.weights.spec import TensorSpec


def layer_weight_count(config: ModelConfig, active: bool = False) -> int:
    """Of all layers, or only those that one token meets. Norms and biases are too few to count."""
    return sum(
        prod(spec.shape) * copies(layer, spec, active)
        for layer in config.layers
        for spec in layer.weights()
        if spec.is_matrix
    )


def copies(layer: Layer, spec: TensorSpec, active: bool) -> int:
    """How many tensors the spec stands for, or how many of them a token reads whole."""
    if spec.experts and isinstance(part := layer.feed_forward, Experts):
        return part.top_k if active else part.num_experts
    return 0 if active and spec.is_table else 1
