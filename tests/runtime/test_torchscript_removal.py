"""gcdbench runs on a torch without TorchScript, and then refuses TorchScript files."""

import subprocess
import sys

import pytest
import torch
from torchscript import script
from toy_models import build_small_network

from gcdbench.errors import InputError
from gcdbench.models.serialized import load_serialized_model

NO_TORCHSCRIPT_PROGRAM = """
import sys, torch

for name in ("ScriptModule", "optimized_execution", "Error", "TracerWarning"):
    vars(torch.jit).pop(name, None)
sys.modules["torch.onnx"] = None

from gcdbench.models import serialized
from gcdbench.runtime.classifier import Classifier

network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8), torch.nn.Flatten()).eval()
images = torch.rand(2, 3, 8, 8)
classifier = Classifier(network, images)
classifier.hint_workload(10**12)
assert torch.allclose(classifier(images).float(), network(images), atol=1e-5)
print([bool(compiled) for compiled in classifier._backend.compiled.values()])
print("torch._dynamo" in sys.modules)
"""


def test_onnx_backend_without_torchscript_exports_and_imports_no_dynamo():
    output = subprocess.check_output([sys.executable, "-c", NO_TORCHSCRIPT_PROGRAM], text=True)
    assert output.split() == ["[True]", "False"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_load_serialized_model_without_loader_names_conversion(tmp_path, monkeypatch):
    script(build_small_network()).save(path := tmp_path / "network.pt")
    monkeypatch.delitem(vars(torch.jit), "load", raising=False)
    monkeypatch.setitem(sys.modules, "torch.jit._serialization", None)
    with pytest.raises(InputError, match=r"cannot load.*torch\.onnx\.export\(.*network\.pt"):
        load_serialized_model(path)
