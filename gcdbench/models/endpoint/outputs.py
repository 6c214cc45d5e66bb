"""Splits the response to a batch into one JSON value per image, and selects among outputs."""

from typing import Any

import numpy as np


class RowCountError(ValueError):
    """A response does not have one row for each image."""

    def __init__(self, image_count: int) -> None:
        super().__init__(f"it does not have one row for each of the {image_count} images")


def is_kserve_v2_response(value: Any) -> bool:
    outputs = value.get("outputs") if isinstance(value, dict) else None
    return (
        isinstance(outputs, list)
        and bool(outputs)
        and all(
            isinstance(tensor, dict) and {"name", "data"} <= tensor.keys() for tensor in outputs
        )
    )


def has_one_row(value: Any) -> bool:
    """Return whether a KServe v2 or TensorFlow Serving response has a batch axis of length 1."""
    if is_kserve_v2_response(value):
        return all(list(tensor.get("shape") or ())[:1] == [1] for tensor in value["outputs"])
    rows = value.get("predictions") if isinstance(value, dict) else None
    return isinstance(rows, list) and len(rows) == 1


def split_response(value: Any, image_count: int) -> list[Any]:
    """Return each image's part of a KServe v2 or TensorFlow Serving response.

    An image's several outputs become an object, by their names. A response in any other format is
    taken to be that of one image.

    Raises:
        RowCountError: The response does not have `image_count` rows.
    """
    if is_kserve_v2_response(value) and not value.get("error"):
        columns = {
            tensor["name"]: _split_tensor(tensor, image_count) for tensor in value["outputs"]
        }
        if len(columns) == 1:  # a named scalar would be read as a label with its score
            [(name, column)] = columns.items()
            return [{name: row if isinstance(row, list) else [row]} for row in column]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if image_count == 1:
        return [value]
    rows = value.get("predictions") if isinstance(value, dict) and not value.get("error") else None
    if not isinstance(rows, list) or len(rows) != image_count:
        raise RowCountError(image_count)
    return rows


def select_output(row: Any, output_name: str | None, class_count: int | None) -> Any:
    """Reduce one image's several outputs to the named one, or the only one with K scores."""
    while isinstance(row, dict) and len(row) == 1 and row.keys() <= {"predictions", "outputs"}:
        [row] = row.values()
        row = row[0] if isinstance(row, list) and len(row) == 1 else row
    if not isinstance(row, dict):
        return row
    if output_name is not None and output_name not in row:
        raise ValueError(
            f"it has no output {output_name!r}; set model.output_name to one of {', '.join(row)}"
        )
    names = [output_name] if output_name else list(row)
    if len(names) > 1:
        names = [name for name in names if np.size(np.array(row[name], object)) == class_count]
    if len(names) != 1 or not isinstance(values := row[names[0]], list | int | float | str):
        return row
    if "logit" in names[0].lower():
        return {"logits": values if isinstance(values, list) else [values]}
    is_scored_label = output_name is None and isinstance(values, float)  # as in {"cat": 0.9}
    return row if is_scored_label else values


def _split_tensor(tensor: dict[str, Any], image_count: int) -> list[Any]:
    """Return each image's elements: a flat list, or a scalar if there is only one."""
    is_float = str(tensor.get("datatype")).startswith(("FP", "BF"))
    elements = np.array(tensor["data"], float if is_float else object)
    first_size = (tensor.get("shape") or [None])[0]
    if elements.size % image_count or (image_count > 1 and first_size != image_count):
        raise RowCountError(image_count)
    return [row[0] if len(row) == 1 else row for row in elements.reshape(image_count, -1).tolist()]
