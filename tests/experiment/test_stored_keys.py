"""The names of stored results hash their keys. A changed name orphans users' results."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gcdbench.cli import main
from gcdbench.models.networks import small_cnn

EXPECTED_NAMES = [
    "angles/folder-small_cnn-aaa_sine-square_linf-d546dc45a7e33f72.json",
    "clean/folder-small_cnn-blacklight-3d2e4461cdf998dd.json",
    "clean/folder-small_cnn-gcd-d7a654f355276c5f.json",
    "clean/folder-small_cnn-irnd-129fee78c0e894c8.json",
    "clean/folder-small_cnn-none-3d257f6dab01c3a5.json",
    "runs/folder-small_cnn-blacklight-eot-ea21c42f293d805e",
    "runs/folder-small_cnn-gcd-eot-7b61c79a4a9729ee",
    "runs/folder-small_cnn-irnd-square_l2-c21180dcdcf10edf",
    "runs/folder-small_cnn-none-eot-e4016ead19aafd05",
]
"""The names that release 0.2.0 wrote, under protocol version 1."""


@pytest.fixture
def base_overrides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["gcdbench"])
    monkeypatch.setattr("gcdbench.experiment.reuse.PROTOCOL_VERSION", 1)
    weights = {
        name: (torch.arange(tensor.numel()) % 7 / 64).view_as(tensor).to(tensor.dtype)
        for name, tensor in small_cnn().state_dict().items()
    }
    torch.save(weights, "weights.pt")
    for index in range(10):
        Path(f"images/{index}").mkdir(parents=True)
        # BMP has no compression, so its bytes do not depend on the library's version.
        Image.fromarray(np.full((28, 28), 20 * index, np.uint8)).save(f"images/{index}/0.bmp")
    source_overrides = ["model=small_cnn", "model.checkpoint=weights.pt", "dataset=folder"]
    return [*source_overrides, "dataset.path=images", "samples=2", "queries=2", "allow_chance=true"]


@pytest.mark.filterwarnings("ignore:The model")
def test_result_names_of_built_in_methods_match_the_release(base_overrides):
    for overrides in [
        ["defense=none,gcd,blacklight", "attack=eot"],
        ["defense=irnd", "attack=square_l2", "targeted=true", "bits=8", "seed=3"],
        ["defense=aaa_sine", "attack=square_alt", "angles=[1]"],
    ]:
        assert main.run([*base_overrides, *overrides, "results_dir=out"]) == 0
    paths = (path for kind in ("runs", "clean", "angles") for path in Path("out", kind).iterdir())
    assert sorted(path.relative_to("out").as_posix() for path in paths) == EXPECTED_NAMES
