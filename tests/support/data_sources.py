"""Loads a user's images as the command line does, and follows the advice in error messages."""

import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from gcdbench.data.image_io import InputFormat
from gcdbench.data.sources import Folder
from gcdbench.errors import InputError
from gcdbench.models.base import LoadedModel

INPUT_FORMAT = InputFormat(size=(8, 8))


def write_gray_images(directory, levels_by_name):
    for name, level in levels_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (level,) * 3).save(directory / name, "PNG")


def load_images(
    path, model_names=None, class_count=None, source=Folder, input_format=INPUT_FORMAT, **settings
):
    model = LoadedModel(None, input_format, class_names=model_names)
    images = model.load_images(Path(), source(path=path, **settings))
    if class_count := class_count or len(model_names or ()):
        images.check_classes(class_count)
    return images


def get_labels_by_level(images):
    """Return the label of each image, by the gray level of its first pixel."""
    levels = (255 * images.load(np.arange(len(images)))[:, 0, 0, 0]).round().long()
    return dict(zip(levels.tolist(), images.labels.tolist(), strict=True))


def follow_advice(function, setting, **settings):
    """Call `function`, and call it again with the first value of `setting` in its error."""
    with pytest.raises(InputError) as error_info:
        function(**settings)
    value = re.findall(
        rf"(?:set|in|as) '?\w+\.{setting}=([^\s']*[^\s'.;])", str(error_info.value), re.I
    )[0]
    return function(**settings | {setting: yaml.safe_load(value)})
