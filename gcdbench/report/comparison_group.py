"""The settings that results must share to be comparable, and their titles and file names."""

import re
from dataclasses import dataclass, field, replace
from zlib import crc32

from gcdbench.report.configs import get_config_comments, split_config_comment
from gcdbench.report.naming import MethodLabel, append_details
from gcdbench.storage.records import Record

NORM_SYMBOLS = {"linf": "ℓ∞", "l2": "ℓ2", "l1": "ℓ1", "l0": "ℓ0"}
GENERIC_MODEL_CONFIGS = ("custom", "timm", "huggingface", "endpoint")
"""Configs whose name does not identify the model."""


@dataclass(frozen=True, order=True)
class ModelDataset:
    """A model and its images."""

    name: str
    """Its part of a file name."""
    title: str = field(compare=False)
    dataset: str = field(compare=False)
    model: str = field(compare=False)
    model_title: str = field(compare=False)
    earlier: bool = field(compare=False)


@dataclass(frozen=True, order=True)
class ComparisonGroup:
    """Results are comparable only if they share all of these fields."""

    model_dataset: ModelDataset
    samples: int
    queries: int
    targeted: bool
    bits: int
    protocol: str = "strict"
    """Empty for results that judge no success, such as angles."""

    @property
    def series(self) -> str:
        """The part of `name` that does not depend on `samples` and `queries`."""
        mode_suffix = ("-targeted" if self.targeted else "") + (
            f"-{self.bits}bit" if self.bits else ""
        )
        return (
            self.model_dataset.name + mode_suffix + ("-paper" if self.protocol == "paper" else "")
        )

    @property
    def name(self) -> str:
        return f"{self.series}-n{self.samples}-q{self.queries}"

    @property
    def title(self) -> str:
        mode_suffix = ", targeted" if self.targeted else ""
        mode_suffix += f", {self.bits}-bit images" if self.bits else ""
        mode_suffix += f", {self.protocol} protocol" if self.protocol else ""
        return (
            f"{self.model_dataset.title}, {self.samples} images, "
            f"{self.queries} queries{mode_suffix}"
        )


def format_eps(eps: float, norm: str = "linf") -> str:
    levels = 255 * eps
    is_fraction = norm == "linf" and eps != round(eps, 3) and abs(levels - round(levels)) < 1e-3
    return f"{levels:.0f}/255" if is_fraction else f"{eps:.4g}"


def format_threat(norm: str, eps: float) -> str:
    return f"{NORM_SYMBOLS.get(norm, norm)} ε = {format_eps(eps, norm)}"


def format_threat_name(norm: str, eps: float) -> str:
    """Format a threat model's part of a file name, such as `linf0.05` or `l2_1`."""
    separator = "_" if norm[-1].isdigit() else ""
    return f"{norm}{separator}{eps:.6g}"


def sanitize_file_name(text: str) -> str:
    """Replace unsafe characters. A checksum then keeps distinct names distinct."""
    sanitized_name = re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:50]
    return (
        sanitized_name
        if sanitized_name == text
        else f"{sanitized_name.strip('_')}_{crc32(text.encode()):08x}"
    )


def build_model_dataset(
    record: Record, model: MethodLabel, directory: str | None, images_revision_index: int
) -> ModelDataset:
    dataset = record["names"]["dataset"]
    comment = get_config_comments("dataset").get(dataset) or record["about"].get("dataset", "")
    dataset_title = directory or split_config_comment(comment)[0] or dataset
    revision_details = [f"earlier images {images_revision_index}"] if images_revision_index else []
    model_title = _get_model_title(record, model)
    title = f"{model_title} on {append_details(dataset_title, revision_details)}"
    name_parts = [directory or dataset, str(replace(model, revision_index=0))]
    if model.revision_index:
        name_parts.append(f"earlier{model.revision_index}")
    name_parts += [text.replace(" ", "_") for text in revision_details]
    name = "-".join(map(sanitize_file_name, name_parts))
    is_earlier = bool(model.revision_index or images_revision_index)
    return ModelDataset(name, title, dataset, model.name, model_title, is_earlier)


def _get_model_title(record: Record, model: MethodLabel) -> str:
    checkpoint_path = record["sources"].get("model")
    candidate_names = [*map(record["model"].get, ("name", "factory", "url")), checkpoint_path]
    display_name = next(
        filter(None, [*candidate_names * (model.name in GENERIC_MODEL_CONFIGS), model.display_name])
    )
    changed_settings = {
        key: value
        for key, value in model.label_settings.items()
        if value not in (display_name, checkpoint_path)
    }
    details = replace(model, label_settings=changed_settings).details
    return append_details(
        display_name, [checkpoint_path] * (checkpoint_path not in (None, display_name)) + details
    )
