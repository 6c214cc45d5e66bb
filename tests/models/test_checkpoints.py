"""Checkpoint files, as training frameworks save them."""

import argparse
import collections
import io
import os
import pickle
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch import nn
from toy_models import build_small_network, create_generator

from gcdbench.models.checkpoints import read_checkpoint
from gcdbench.models.sources import Timm
from gcdbench.models.state_dict import load_state_dict

OTHER_WEIGHTS = build_small_network().state_dict()
EXPECTED_WEIGHTS = {key: value + 1 for key, value in OTHER_WEIGHTS.items()}


class AttributeDict(dict):
    """The dict subclass in which Lightning stores hyperparameters."""


class PickledCall:
    """Is pickled as the given call, and optionally a state, as `__reduce__` returns them."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def load_checkpoint(network, path):
    load_state_dict(network, read_checkpoint(path), path)
    return network


def add_prefix(prefix, weights=EXPECTED_WEIGHTS):
    return {prefix + key: value for key, value in weights.items()}


def loads_expected_weights(path):
    loaded_weights = load_checkpoint(build_small_network(), path).state_dict()
    return all(torch.equal(loaded_weights[key], value) for key, value in EXPECTED_WEIGHTS.items())


EXTRA_ENTRIES = {
    "args": argparse.Namespace(lr=0.1, out=Path("runs")),
    "best": np.float64(0.9),
    "history": [np.arange(3), collections.defaultdict(list, loss=[1.0]), range(3), int],
    "hyper_parameters": AttributeDict(width=3, config=OmegaConf.create({"a": [1]})),
    "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}},
}


@pytest.mark.parametrize(
    "content",
    [
        EXPECTED_WEIGHTS,
        {"epoch": 3, **EXPECTED_WEIGHTS},
        {"net": add_prefix("module.")},
        {"weights": add_prefix("model._orig_mod.")},
        {key.replace("head.", "head._orig_mod."): value for key, value in EXPECTED_WEIGHTS.items()},
        (EXPECTED_WEIGHTS, 3),
        {"state_dict": EXPECTED_WEIGHTS, **EXTRA_ENTRIES},
    ],
)
@pytest.mark.parametrize("use_zip_format", [True, False])
def test_load_state_dict_any_prefix_loads_silently(tmp_path, capsys, content, use_zip_format):
    torch.save(content, tmp_path / "a.pt", _use_new_zipfile_serialization=use_zip_format)
    assert loads_expected_weights(tmp_path / "a.pt")
    assert not capsys.readouterr().err


def test_read_checkpoint_safetensors_is_detected_by_content(tmp_path):
    save_file(EXPECTED_WEIGHTS, tmp_path / "model.bin")
    assert loads_expected_weights(tmp_path / "model.bin")


@pytest.mark.parametrize(
    ("content", "unused_key"),
    [
        ({"state_dict": OTHER_WEIGHTS, "state_dict_ema": EXPECTED_WEIGHTS}, "state_dict/"),
        (
            {"model": OTHER_WEIGHTS, "ema": add_prefix("module.") | {"n_averaged": torch.ones(())}},
            "model/",
        ),
        (
            {"state_dict": add_prefix("model.", OTHER_WEIGHTS) | add_prefix("model_ema.")},
            "state_dict/model.",
        ),
        ({"state_dict": add_prefix("model.") | {"loss.weight": torch.ones(3)}}, "loss.weight"),
        ({"model": EXPECTED_WEIGHTS, "teacher": OTHER_WEIGHTS}, "teacher/"),
    ],
)
def test_load_state_dict_unused_weights_are_reported(tmp_path, capsys, content, unused_key):
    torch.save(content, tmp_path / "a.pt")
    assert loads_expected_weights(tmp_path / "a.pt")
    assert f"{unused_key}'" in capsys.readouterr().err.partition("and not")[2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"student": EXPECTED_WEIGHTS, "teacher": OTHER_WEIGHTS}, "both 'student/' and 'teacher/'"),
        (dict(list(EXPECTED_WEIGHTS.items())[:-1]), r"Missing key.*head\.2\.bias"),
        (EXPECTED_WEIGHTS | {"more.weight": torch.ones(1)}, r"Unexpected key.*more\.weight"),
        (build_small_network(), "pickled model"),
    ],
)
def test_load_state_dict_mismatched_keys_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(ValueError, match=message):
        load_checkpoint(build_small_network(), tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<!DOCTYPE html><p>Sign in", "web page"),
        (b"", "empty"),
        (b"PK\x03\x04 and no more", "half a download"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"\x89HDF\r\n", "Keras"),
        (pickle.dumps([1, 2]), "corrupt or needs pickled code"),
        (b"lr: 0.1", "no format"),
    ],
)
def test_read_checkpoint_other_format_is_named(tmp_path, content, message):
    (tmp_path / "a.pt").write_bytes(content)
    with pytest.raises(ValueError, match=message) as error_info:
        load_checkpoint(build_small_network(), tmp_path / "a.pt")
    assert ("web page" in str(error_info.value)) == (message == "web page")


def test_read_checkpoint_pickled_code_is_not_run(tmp_path):
    path, marker_path = tmp_path / "a.pt", tmp_path / "ran"
    torch.save({"net": EXPECTED_WEIGHTS, "hook": PickledCall(marker_path.touch, ())}, path)
    with pytest.raises(ValueError, match="pickled code"):
        load_checkpoint(build_small_network(), path)
    torch.save(
        {"net": EXPECTED_WEIGHTS, "hook": PickledCall(os.makedirs, (str(marker_path),))}, path
    )
    with pytest.raises(ValueError, match="pickled code"):
        load_checkpoint(build_small_network(), path)
    torch.save({"net": EXPECTED_WEIGHTS, "hook": PickledCall(open, (str(marker_path), "w"))}, path)
    assert loads_expected_weights(path)
    for call in (
        PickledCall(open, (str(marker_path), "w")),
        PickledCall(os.makedirs, (str(marker_path),)),
    ):
        torch.save(
            {"net": EXPECTED_WEIGHTS, "hook": call}, path, _use_new_zipfile_serialization=False
        )
        assert loads_expected_weights(path)
    assert not marker_path.exists()


def build_marker_calls(marker_path):
    """Return objects that create `marker_path` if they are unpickled without restriction."""
    arguments = str(marker_path), "w"
    call, nested_file = PickledCall(open, arguments), io.BytesIO()
    torch.save(call, nested_file, _use_new_zipfile_serialization=False)
    return {
        "direct": call,
        "nested_load": PickledCall(torch.storage._load_from_bytes, (nested_file.getvalue(),)),
        "nested_pickle": PickledCall(pickle.loads, (pickle.dumps(call),)),
        "callable_argument": PickledCall(
            torch._tensor._rebuild_from_type_v2, (open, torch.Tensor, arguments, {})
        ),
        "state_setter": PickledCall(str, arguments[:1], "w", None, None, open),
        "iterator": PickledCall(set, (PickledCall(map, (open, arguments[:1], ["w"])),)),
    }


@pytest.mark.parametrize("name", build_marker_calls(""))
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("use_zip_format", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_read_checkpoint_indirect_call_is_not_run(tmp_path, name, protocol, use_zip_format):
    path, marker_path = tmp_path / "a.pt", tmp_path / "ran"
    content = {"net": EXPECTED_WEIGHTS, "hook": build_marker_calls(marker_path)[name]}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": use_zip_format}
    torch.save(content, path, **options)
    assert loads_expected_weights(path)
    assert not marker_path.exists()
    with suppress(Exception):  # it may reject the call's result
        torch.load(path, weights_only=False)
    assert marker_path.exists()


@pytest.mark.parametrize("has_zip_suffix", [True, False])
def test_read_checkpoint_tar_format_is_refused(tmp_path, has_zip_suffix):
    path, marker_path = tmp_path / "a.pt", tmp_path / "ran"
    (tmp_path / "storages").write_bytes(pickle.dumps(build_marker_calls(marker_path)["direct"]))
    with tarfile.open(path, "w") as archive:
        archive.add(tmp_path / "storages", "storages")
    if has_zip_suffix:
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("a/data.pkl", pickle.dumps({}))
    with pytest.raises(ValueError, match=r"no format|corrupt"):
        read_checkpoint(path)
    assert not marker_path.exists()


def test_read_checkpoint_needs_no_torch_load(tmp_path, monkeypatch):
    torch.save(EXPECTED_WEIGHTS, tmp_path / "a.pt")
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    monkeypatch.delattr(torch, "load")
    assert loads_expected_weights(tmp_path / "a.pt")


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("view", [(0, (1000,), (1,)), (1000, (2,), (1,)), (0, (2,), (-5,))])
@pytest.mark.filterwarnings("ignore")
def test_read_checkpoint_view_beyond_storage_is_refused(tmp_path, is_quantized, view):
    tensor = torch.ones(2)
    tensor = torch.quantize_per_tensor(tensor, 1.0, 0, torch.qint8) if is_quantized else tensor
    rebuild, arguments = tensor.__reduce_ex__(2)
    for call in (
        PickledCall(rebuild, (arguments[0], *view, *arguments[4:])),
        PickledCall(rebuild, arguments, (tensor, *view)),  # Tensor.__setstate__ sets the view
    ):
        torch.save({"weight": call}, tmp_path / "a.pt")
        with pytest.raises(ValueError, match="corrupt"):
            read_checkpoint(tmp_path / "a.pt")


@pytest.mark.parametrize("use_zip_format", [True, False])
def test_read_checkpoint_keeps_dtypes_and_views(tmp_path, use_zip_format):
    matrix, path = torch.arange(12.0).reshape(3, 4), tmp_path / "a.pt"
    saved_tensors = {
        "turned": matrix.T,
        "part": matrix[1:, 2],
        "half": nn.Parameter(matrix.bfloat16()),
        "count": torch.tensor(7),
        "mask": matrix > 4,
        "empty": torch.ones(0),
        "unsigned": matrix.to(torch.uint16),
        "complex": matrix * 1j,
    }
    torch.save(saved_tensors, path, _use_new_zipfile_serialization=use_zip_format)
    torch.testing.assert_close(read_checkpoint(path), saved_tensors, atol=0, rtol=0)


@pytest.mark.parametrize("length", [0, 3])  # an empty tensor is cut within its length
def test_read_checkpoint_truncated_legacy_file_is_refused(tmp_path, length):
    path = tmp_path / "a.pt"
    torch.save({"last": torch.ones(length)}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="corrupt"):
        read_checkpoint(path)


@pytest.mark.filterwarnings("ignore")
def test_load_state_dict_quantized_weights_load(tmp_path):
    def build_quantized_network():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 3)), {nn.Linear})

    saved_network, x = build_quantized_network(), torch.rand(2, 6, generator=create_generator())
    torch.save({"model": add_prefix("net.", saved_network.state_dict())}, tmp_path / "a.pt")
    assert torch.equal(
        load_checkpoint(build_quantized_network(), tmp_path / "a.pt")(x), saved_network(x)
    )


def test_timm_fine_tuned_checkpoint_sets_class_count(tmp_path):
    fine_tuned_network = timm.create_model("test_resnet", num_classes=3)
    torch.save(
        {"state_dict": add_prefix("model.", fine_tuned_network.state_dict())}, tmp_path / "a.pt"
    )
    model = Timm(name="test_resnet", checkpoint=tmp_path / "a.pt").load(tmp_path)
    assert torch.equal(model.network.wrapped.fc.weight, fine_tuned_network.fc.weight)
    assert model.class_names is None
