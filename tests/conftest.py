import logging
import os
import sys
import tempfile
from contextlib import nullcontext

import emulation
import pytest
import torch
from hypothesis import settings
from PIL import Image
from toy_models import build_small_network, generate_labeled_images

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Tests use a temporary cache and never contact the model hub. Child processes inherit this.
_cache_directory = tempfile.TemporaryDirectory()
os.environ |= {
    "XDG_CACHE_HOME": _cache_directory.name,
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
os.environ["MPLCONFIGDIR"] = _cache_directory.name
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def clear_secrets(monkeypatch):
    """Keep the secrets that one test registers out of the run keys of later tests."""
    monkeypatch.setattr("gcdbench.storage.redaction._secret_labels", {})


@pytest.fixture(autouse=True)
def shorten_apgd(monkeypatch):
    """At full length, APGD would add seconds to each audit of a model that resists it."""
    monkeypatch.setattr("gcdbench.engine.white_box.STEP_COUNT", 5)
    monkeypatch.setattr("gcdbench.engine.white_box.MAX_TARGET_COUNT", 1)


@pytest.fixture(autouse=True)
def restore_root_logger():
    """Hydra's information flags configure logging for the rest of the process."""
    logger = logging.getLogger()
    level, handlers = logger.level, logger.handlers[:]
    yield
    logger.setLevel(level)
    logger.handlers[:] = handlers


@pytest.fixture
def net():
    """A float64 model, so that no result depends on batch-dependent rounding."""
    return build_small_network().double()


@pytest.fixture
def data(net):
    return generate_labeled_images(net, 12)


@pytest.fixture
def gpu(monkeypatch):
    """Provide a device inside a `with` block: a real one if available, unless `emulated`."""

    def provide_device(device_type, emulated=False):
        if device_type == "cuda" and torch.cuda.is_available() and not emulated:
            return nullcontext()
        return emulation.emulate_device(monkeypatch, device_type)

    return provide_device


@pytest.fixture
def skip_report_page(monkeypatch):
    """Leave an audit's report.html empty. Its figures take half of a small audit's time."""
    monkeypatch.setattr("gcdbench.report.documents.audit_outputs.render_page", lambda *_: "")


@pytest.fixture
def user_directory(tmp_path, monkeypatch):
    """A working directory with a checkpoint, and one directory of PNG files per class."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["gcdbench"])
    network = build_small_network()
    torch.save(network.state_dict(), "net.pt")
    for index, (image, label) in enumerate(zip(*generate_labeled_images(network, 24), strict=True)):
        (tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        pixels = (255 * image).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(f"photos/{label}/{index}.png")
    return tmp_path
