"""A tiny target, and the drafters that `auto` can find for it."""

from srt.models.config import load_model_config
from srt.models.heads.catalog import remember_head
from support.plain_eagle import PlainHead
from support.tiny_models import edit_json, write_model


def write_target_and_hub(folder):
    """The target, and the root of a mock hub with owner/small and the head owner/head."""
    target = write_model(folder / "target", num_hidden_layers=4)
    small = write_model(folder / "hub/small", num_hidden_layers=1, seed=1)
    template = (small / "chat_template.jinja").read_text()
    edit_json(small / "tokenizer_config.json", chat_template=template)
    (small / "pytorch_model.bin").write_bytes(b"never fetched")
    PlainHead(target, feature_layers=(1, 2, 3)).write(folder / "hub/head")
    return target, folder / "hub"


def train_head(target, folder):
    """Leaves a random head as `alula train` would."""
    model = load_model_config(str(target))
    head = PlainHead(target, feature_layers=(1, 2, 3)).write(folder)
    named = {"name": model.name, "fingerprint": model.fingerprint}
    edit_json(head / "config.json", alula={"format_version": 1, "target": named})
    assert remember_head(model, head)
    return head
