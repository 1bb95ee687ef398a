"""EAGLE heads in plain PyTorch, with random weights, and their files in each published layout.

Nothing here comes from `srt`, and nothing is cached: each guess is computed from the first token.
"""

import json
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from support.tiny_models import load_reference

HEADS, KV_HEADS, HEAD_SIZE, WIDE = 2, 1, 64, 80  # all unlike the tiny targets'
EPS, THETA = 1e-2, 300.0  # far from any default
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"

# As in the original heads for Qwen2, whose window is switched off.
QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "qkv_bias": True}
QWEN2 |= {"sliding_window": 2, "use_sliding_window": False, "max_window_layers": 28}
SECOND_SLIDES = {"sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]}

reference_of = cache(load_reference)


def target_features(target, token_ids, layers=None):
    """[tokens, width]: the streams entering `layers`, or else the last one after its norm."""
    states = reference_of(target)(torch.tensor([token_ids]), output_hidden_states=True)
    return torch.cat([states.hidden_states[index][0] for index in layers or [-1]], 1)


@dataclass
class PlainHead:
    target: Path
    kind: str = "eagle3"
    variants: tuple = ()  # the settings that are true, such as "fc_norm"
    bias: bool = False
    feature_layers: tuple = ()  # inputs; with none, the config names none
    vocabulary: tuple = ()  # the target's ids that it drafts; with none, all
    borrows: tuple = ("embed_tokens",)  # which of that and lm_head its file lacks
    width: int = 0  # with none, the target's
    num_layers: int = 1
    biased: str = ""  # which of attention's matrices have a bias, such as "qkv"
    windows: tuple = ()  # by layer, how many rows a row sees; None for all
    settings: dict = field(default_factory=dict)  # what its layers' config says of those two
    dtype: torch.dtype = torch.bfloat16
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(5))

    def __post_init__(self):
        self.model = reference_of(self.target)
        config = self.model.config
        self.width = self.width or config.hidden_size
        self.token_ids = torch.tensor(self.vocabulary or range(config.vocab_size))
        depth, self.is_third = config.num_hidden_layers, self.kind == "eagle3"
        self.layers = (self.feature_layers or (2, depth // 2, depth - 3)) if self.is_third else None

    @cached_property
    def weights(self):
        width, theirs = self.width, self.model.config.hidden_size
        features = theirs * len(self.layers or [-1])
        shapes = {"fc": (width, features if self.is_third else 2 * width)}
        for index in range(self.num_layers):
            reads = 2 * width if self.is_third and not index else width
            layer = {
                "self_attn.q_proj": (HEADS * HEAD_SIZE, reads),
                "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, reads),
                "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, reads),
                "self_attn.o_proj": (width, HEADS * HEAD_SIZE),
                "mlp.gate_proj": (WIDE, width),
                "mlp.up_proj": (WIDE, width),
                "mlp.down_proj": (width, WIDE),
                "post_attention_layernorm": (width,),
            }
            if index or self.is_third or "layernorms" in self.variants:
                layer["input_layernorm"] = (width,)
            shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        if self.is_third:
            shapes |= {"layers.0.hidden_norm": (width,), "norm": (width,)}
        if "norm_before_fc" in self.variants:
            shapes["input_norm"] = (features,)
        if "fc_norm" in self.variants:
            shapes |= {f"fc_norm.{index}": (theirs,) for index in range(len(self.layers))}
        if "layernorms" in self.variants:
            shapes |= {"embedding_layernorm": (width,), "pre_lm_head_layernorm": (width,)}
        if self.is_third and "lm_head" not in self.borrows:
            shapes["lm_head"] = (len(self.token_ids), width)
        if "embed_tokens" not in self.borrows:
            shapes["embed_tokens"] = (self.model.config.vocab_size, width)

        weights = {}
        for name, shape in shapes.items():
            noise = torch.randn(shape, generator=self.generator)
            weights[f"{name}.weight"] = noise / shape[1] ** 0.5 if shape[1:] else 1 + 0.3 * noise
        if "embed_tokens" in shapes and width == theirs:  # as if the target were its fine-tune
            weights["embed_tokens.weight"] += self.model.get_input_embeddings().weight
        if self.bias:
            weights["fc.bias"] = 0.5 * torch.randn(width, generator=self.generator)
        for index, part in product(range(self.num_layers), self.biased):
            name = f"layers.{index}.self_attn.{part}_proj"
            weights[f"{name}.bias"] = 0.5 * torch.randn(shapes[name][0], generator=self.generator)
        return {name: weight.to(self.dtype).float() for name, weight in weights.items()}

    def guesses(self, token_ids, drafts=()):
        """Logits over `self.token_ids` for what follows `token_ids` and then `drafts`."""
        carried = self._project(self._features(tuple(token_ids[:-1])))
        tokens = list(token_ids[1:])
        logits, outputs = self._run(tokens, carried)
        for draft in drafts:
            carried, tokens = torch.cat([carried, outputs[-1:]]), [*tokens, draft]
            logits, outputs = self._run(tokens, carried)
        return logits[-1]

    @cached_property
    def _features(self):
        return cache(lambda token_ids: target_features(self.target, token_ids, self.layers))

    def _project(self, features):
        if not self.is_third:
            return features
        if "norm_before_fc" in self.variants:
            features = self._norm(features, "input_norm")
        if "fc_norm" in self.variants:
            parts = enumerate(features.chunk(len(self.layers), 1))
            features = torch.cat([self._norm(x, f"fc_norm.{i}") for i, x in parts], 1)
        return self._linear(features, "fc")

    def _run(self, tokens, carried):
        """Each row's logits, and what it hands to a deeper step."""
        table, has_norms = self.model.get_input_embeddings().weight, "layernorms" in self.variants
        if self.is_third:
            embedded = self.weights.get("embed_tokens.weight", table)[tokens]
            normed = self._norm(carried, "layers.0.hidden_norm")
            read = torch.cat([self._norm(embedded, "layers.0.input_layernorm"), normed], 1)
            x = normed if "norm_before_residual" in self.variants else carried
        else:
            embedded = table[tokens]
            embedded = self._norm(embedded, "embedding_layernorm") if has_norms else embedded
            x = self._linear(torch.cat([embedded, carried], 1), "fc")
            read = self._norm(x, "layers.0.input_layernorm") if has_norms else x
        for index in range(self.num_layers):
            layer = f"layers.{index}"
            read = self._norm(x, f"{layer}.input_layernorm") if index else read
            window = self.windows[index] if self.windows else None
            x = x + self._attention(read, f"{layer}.self_attn", window or len(x))
            y = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self._linear(y, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
            x = x + self._linear(F.silu(gate) * up, f"{layer}.mlp.down_proj")

        x = self._norm(x, "pre_lm_head_layernorm") if has_norms else x
        final = self._norm(x, "norm") if self.is_third else x
        table = self.weights.get("lm_head.weight", self.model.lm_head.weight[self.token_ids])
        return final @ table.T, final if "norm_output" in self.variants else x

    def _attention(self, x, prefix, window):
        angles = torch.arange(len(x))[:, None] * THETA ** -(torch.arange(0, 1, 2 / HEAD_SIZE))

        def by_head(name):
            return self._linear(x, f"{prefix}.{name}").view(len(x), -1, HEAD_SIZE).transpose(0, 1)

        def rotated(y):
            (a, b), cos, sin = y.chunk(2, -1), angles.cos(), angles.sin()
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        q, k, v = rotated(by_head("q_proj")), rotated(by_head("k_proj")), by_head("v_proj")
        seen = torch.ones(len(x), len(x), dtype=torch.bool).tril().triu(1 - window)
        attended = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        return self._linear(attended.transpose(0, 1).flatten(1), f"{prefix}.o_proj")

    def _linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, x, name):
        return F.rms_norm(x, x.shape[1:], self.weights[f"{name}.weight"], EPS)

    def files(self, layout="original"):
        """(config, tensors) in the layout "original", "specforge" or "speculators"."""
        vocab_size = self.model.config.vocab_size
        layer = {
            "model_type": "llama",
            "hidden_act": "silu",
            "hidden_size": self.width,
            "intermediate_size": WIDE,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_SIZE,
            "max_position_embeddings": 2048,
            "rms_norm_eps": EPS,
            "rope_theta": THETA,
            "vocab_size": vocab_size,
            **self.settings,
        }
        config = dict.fromkeys(self.variants, True)
        tensors = {name: weight.to(self.dtype) for name, weight in self.weights.items()}
        if self.is_third:
            config["draft_vocab_size"] = len(self.token_ids)
            if self.width != self.model.config.hidden_size:
                config["target_hidden_size"] = self.model.config.hidden_size
            if self.vocabulary or layout == "specforge":
                tensors["d2t"] = self.token_ids - torch.arange(len(self.token_ids))
                tensors["t2d"] = torch.isin(torch.arange(vocab_size), self.token_ids)

        if layout == "speculators":
            config |= {
                "architectures": [f"{self.kind.capitalize()}Speculator"],
                "speculators_model_type": self.kind,
                "speculators_config": {"verifier": {"name_or_path": str(self.target)}},
                "transformer_layer_config": layer,
            }
            if self.is_third:
                return config | {LAYER_IDS: list(self.feature_layers) or None}, tensors
            tensors = renamed(tensors, {"fc.": "fusion_fc.", "layers.0.": "transformer."})
            return config | {"fusion_bias": self.bias}, tensors

        suffix = self.kind.capitalize() if layout == "specforge" else ""
        config |= {"architectures": [f"LlamaForCausalLM{suffix}"], "pad_token_id": 0} | layer
        if self.bias == self.is_third:  # not the default
            config["bias"] = self.bias
        if self.feature_layers:
            config["eagle_config"] = {LAYER_IDS: [index - 1 for index in self.feature_layers]}
        return config, renamed(tensors, {"layers.0.": "midlayer."} if self.is_third else {})

    def write(self, folder, layout="original"):
        return write_files(folder, *self.files(layout))


def renamed(tensors, starts):
    def rename(name):
        start = next(filter(name.startswith, starts), None)
        return name if start is None else starts[start] + name.removeprefix(start)

    return {rename(name): tensor for name, tensor in tensors.items()}


def write_files(folder, config, tensors, file="model.safetensors", **options):
    """Returns `folder`. `options` are torch.save's."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if file.endswith(".bin"):
        torch.save(tensors, folder / file, **options)
    else:
        save_file(tensors, folder / file, {"format": "pt"})
    return folder
