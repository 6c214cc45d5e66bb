"""Writes and reads directories of image files."""

from PIL import Image

from gcdbench.data.directory import read_directory
from gcdbench.data.image_io import InputFormat

INPUT_FORMAT = InputFormat(size=(8, 8))


RED = (200, 30, 30)


def write_image(path, color=RED, size=(8, 8)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, color).save(path)


def read_images(directory, class_order=None, input_format=INPUT_FORMAT):
    return read_directory(directory, None, class_order, input_format)


def get_labels_by_directory(images):
    return {
        path.parent.name: int(label)
        for path, label in zip(images.paths, images.labels, strict=True)
    }
