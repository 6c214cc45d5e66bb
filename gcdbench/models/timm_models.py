"""Networks from timm, with the hub's weights or shaped for a checkpoint's."""

import re
from typing import Any

from gcdbench.errors import InputError, suggest_name
from gcdbench.models.checkpoints import Checkpoint
from gcdbench.models.state_dict import strip_wrapper_names


def create_timm_network(
    name: str, checkpoint: Checkpoint | None = None, size: tuple[int, int] | None = None
) -> Any:
    """Create a pretrained network or, given a `checkpoint`, an untrained one with its class count.

    `size` is the input size, on which some architectures depend.
    """
    options: dict[str, Any] = {}
    if checkpoint or size:
        template = _call_create_model(name)
        if size and template.pretrained_cfg.get("fixed_input_size"):
            options["img_size"] = size
        class_count = _count_classes(template, checkpoint or {})
        if class_count != template.num_classes:
            options["num_classes"] = class_count
        if checkpoint and not options:
            return template
    return _call_create_model(name, pretrained=not checkpoint, **options)


def find_stored_size(checkpoint: Checkpoint) -> tuple[int, int] | None:
    """Return the input size among the arguments that timm's trainer stores, if it was set."""
    match checkpoint.get("args/input_size"), checkpoint.get("args/img_size"):
        case [_, int(height), int(width)], _:
            return height, width
        case _, int(side):
            return side, side
    return None


def _count_classes(network: Any, checkpoint: Checkpoint) -> int:
    head_names = network.pretrained_cfg.get("classifier") or ""
    head_pattern = re.escape(head_names if isinstance(head_names, str) else head_names[0])
    row_counts = [
        len(weight)
        for key, weight in checkpoint.items()
        if re.search(rf"(^|[./]){head_pattern}\.weight$", strip_wrapper_names(key))
    ]
    return row_counts[-1] if row_counts else network.num_classes


def _call_create_model(name: str, **options: Any) -> Any:
    import timm

    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}. {suggest_name(name, timm.list_models())}")
    try:
        return timm.create_model(name, **options)
    except Exception as error:  # the hub's errors share no base class
        raise InputError(
            f"Cannot load {name} ({type(error).__name__}). Check model.name and model.size, or "
            f"download model.safetensors from https://huggingface.co/timm/{name} and give it as "
            "model.checkpoint=FILE."
        ) from error
