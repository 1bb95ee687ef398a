"""The speculators library's half of the DFlash tests. It runs with that library's packages.

    python dflash_side.py score TARGET FOLDER TOKEN_IDS
    python dflash_side.py train TARGET FOLDER KIND

`score` converts the head in FOLDER/z-lab, and writes heads of its own beside it. It saves in
FOLDER/scores.pt what each makes of a block at every position. `train` learns from the token ids in
FOLDER/text.pt, and writes FOLDER/KIND.
"""

import json
import sys
from pathlib import Path

import torch
from speculators import SpeculatorModel
from speculators.convert.dflash.converter import DFlashConverter
from speculators.models.dflash import DFlashDraftModel
from speculators.models.dflash2 import DFlash2DraftModel
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config

KINDS = {"dflash": DFlashDraftModel, "dflash2": DFlash2DraftModel}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
SECOND = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 32, "selector_top_k": 5}
STEPS, TEXTS, LENGTH, ANCHORS = 800, 3, 64, 40


def new_head(kind, target, layers=None, kept=None, **own):
    names = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    shape = {name: getattr(target.config, name) for name in names}
    shape |= {"intermediate_size": 128, "num_hidden_layers": 2} | (layers or {})
    # It names a Llama by default, and builds Qwen3's layers all the same.
    config = Qwen3Config(**shape, use_sliding_window=True) if layers else LlamaConfig(**shape)
    maps = (kept, kept.nonzero().flatten() - torch.arange(kept.sum())) if kept is not None else ()
    return KINDS[kind].from_training_args(
        config,
        *maps,
        verifier_name_or_path=target.name_or_path,
        draft_vocab_size=config.vocab_size if kept is None else int(kept.sum()),
        draft_attn_impl="eager",
        **{"block_size": 6, "mask_token_id": 1, "target_layer_ids": [1, 3]} | own,
    )


def inputs_for(head, target, token_ids):
    """The texts [texts, length] end to end, as the library packs them."""
    with torch.no_grad():
        last = []
        hook = target.model.norm.register_forward_pre_hook(lambda _, given: last.extend(given))
        streams = [*target(token_ids, output_hidden_states=True).hidden_states[:-1], *last]
        hook.remove()
    texts, length = token_ids.shape
    packed = {
        "hidden_states": torch.cat([streams[index] for index in head.target_layer_ids], 2),
        "input_ids": token_ids,
        "loss_mask": (torch.arange(length) < length - head.block_size).expand(texts, -1).float(),
        "verifier_last_hidden_states": streams[-1],
        "document_ids": torch.arange(texts)[:, None].expand(-1, length),
        "position_ids": torch.arange(length).expand(texts, -1),
    }
    return {name: it.flatten(0, 1)[None] for name, it in packed.items()}


def scores_of(head, target, token_ids):
    """By the root's position: logits [rows, vocabulary], and with a selector the ids [rows, k] and
    their scores [rows, vocabulary, k] after every token."""
    padded = torch.tensor([token_ids + [0] * head.block_size])
    inputs = inputs_for(head, target, padded)
    hidden, logits, *_ = head._backbone_forward(**inputs, max_anchors=len(token_ids))
    hidden, logits = (it.view(len(token_ids), head.block_size, -1) for it in (hidden, logits))
    scores = {"logits": logits}
    if selector := getattr(head, "candidate_selector", None):
        by_token = [
            selector.select(logits, hidden, torch.full(logits.shape[:2], before))
            for before in range(logits.shape[2])
        ]
        scores |= {"ids": by_token[0][0], "after": torch.stack([it[1] for it in by_token], 2)}
    first = 0 if head.config.sample_from_anchor else 1
    return {name: it[:, first:] for name, it in scores.items()}


def with_moving_windows(head):
    """z-lab's window ends at each row's own position, where the library's ends at the root's."""
    create = head._create_attention_mask

    def moved(**given):
        mask = create(**given)
        if window := given["sliding_window"]:
            rows = (given["anchor_positions"][:, None] + torch.arange(head.block_size)).flatten()
            keys = torch.cat([torch.arange(given["total_seq_len"]), rows])
            mask = mask.masked_fill(rows[:, None] - keys >= window, -torch.inf)
        return mask

    head._create_attention_mask = moved
    return head


@torch.no_grad()
def score(target, folder, token_ids):
    token_ids, kept = json.loads(token_ids), torch.arange(target.config.vocab_size) % 3 > 0
    heads = {
        "plain": new_head("dflash", target),
        "causal windows": new_head("dflash", target, SLIDING | {"attention_bias": True}),
        "fewer tokens": new_head("dflash", target, kept=kept, sample_from_anchor=True),
        "second": new_head("dflash2", target, SLIDING, **SECOND),
        "second from anchor": new_head("dflash2", target, sample_from_anchor=True, **SECOND),
    }
    for name, head in heads.items():
        for key, weight in head.named_parameters():
            if weight.requires_grad:
                noise, is_matrix = torch.randn_like(weight), weight.dim() == 2 and "book" not in key
                weight.copy_(
                    noise / weight.shape[1] ** 0.5 if is_matrix else ("norm" in key) + 0.4 * noise
                )
        head.save_pretrained(folder / name)

    DFlashConverter().convert(folder / "z-lab", folder / "converted", target.name_or_path, False)
    loaded = SpeculatorModel.from_pretrained(folder / "converted")
    loaded.config.transformer_layer_config._attn_implementation = "eager"
    heads["converted"] = type(loaded)(loaded.config).float()
    heads["converted"].load_state_dict(loaded.state_dict())
    scores = {name: scores_of(head, target, token_ids) for name, head in heads.items()}
    for name in ("causal windows", "second"):
        scores[f"{name}, moving"] = scores_of(with_moving_windows(heads[name]), target, token_ids)
    torch.save(scores, folder / "scores.pt")


def train(target, folder, kind):
    """With the library's own forward pass and loss."""
    own = SECOND | {"conv_kernel_size": 2, "selector_top_k": 16} if kind == "dflash2" else {}
    head = new_head(kind, target, block_size=8, **own)
    windows = torch.load(folder / "text.pt").unfold(0, LENGTH, 1)
    parameters = [it for it in head.parameters() if it.requires_grad]
    optimizer = torch.optim.AdamW(parameters)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=STEPS)
    recipe, _ = head.get_trainer_kwargs(
        loss_fn="kl_div", loss_implementation="eager", max_anchors=ANCHORS
    )
    for _ in range(STEPS):
        inputs = inputs_for(head, target, windows[torch.randint(len(windows), (TEXTS,))])
        _, loss, _ = head(**inputs, **recipe)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    head.save_pretrained(folder / kind)


if __name__ == "__main__":
    job, target_folder, output, argument = sys.argv[1:]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.float32)
    {"score": score, "train": train}[job](model, Path(output), argument)
