"""The caller's TF32 settings are restored exactly, whichever interface has set them."""

from itertools import product

import pytest
import torch
from toy_models import build_small_network, generate_labeled_images

from gcdbench import defend, evaluate
from gcdbench.attacks import Square
from gcdbench.defenses import GCD
from gcdbench.runtime.devices import get_tf32_operations, use_deterministic_kernels

pytestmark = pytest.mark.skipif(
    not hasattr(torch.backends, "_get_fp32_precision_state"),
    reason="this version of PyTorch cannot read the settings before inheritance is resolved",
)

BACKENDS, CUDNN, MATMUL = torch.backends, torch.backends.cudnn, torch.backends.cuda.matmul
PRECISIONS = None, "none", "ieee", "tf32"
VALUES_BY_FLAG = {
    (CUDNN, "allow_tf32"): (None, False, True),
    (MATMUL, "allow_tf32"): (None, False, True),
    (BACKENDS, "fp32_precision"): (None, "ieee", "tf32", "bf16"),
    (CUDNN, "fp32_precision"): (None, "ieee", "tf32"),
    (CUDNN.conv, "fp32_precision"): PRECISIONS,
    (CUDNN.rnn, "fp32_precision"): PRECISIONS,
    (MATMUL, "fp32_precision"): PRECISIONS,
}


def get_precision_settings():
    return BACKENDS._get_fp32_precision_state(), CUDNN.deterministic, CUDNN.benchmark


@pytest.fixture(autouse=True)
def restore_defaults():
    default_state = BACKENDS._get_fp32_precision_state()
    yield lambda: BACKENDS._set_fp32_precision_state(default_state)
    BACKENDS._set_fp32_precision_state(default_state)


@pytest.mark.parametrize("matmul_precision", [None, "medium"])
def test_deterministic_kernels_any_flag_combination_is_restored(matmul_precision, restore_defaults):
    for flag_values in product(*VALUES_BY_FLAG.values()):
        restore_defaults()
        if matmul_precision:
            torch.set_float32_matmul_precision(matmul_precision)
        for (owner, name), value in zip(VALUES_BY_FLAG, flag_values, strict=True):
            if value is not None:
                setattr(owner, name, value)
        expected, expected_operations = get_precision_settings(), get_tf32_operations()
        with use_deterministic_kernels(exact=True):
            assert {operation.fp32_precision for operation in (CUDNN.conv, CUDNN.rnn, MATMUL)} == {
                "ieee"
            }
        assert get_precision_settings() == expected, flag_values
        with use_deterministic_kernels(exact=False):
            assert get_tf32_operations() == expected_operations
        assert get_precision_settings() == expected, flag_values


def test_deterministic_kernels_after_exception_restores_settings():
    expected = get_precision_settings()
    with pytest.raises(KeyError), use_deterministic_kernels(exact=True):
        raise KeyError
    assert get_precision_settings() == expected


def test_deterministic_kernels_overlapping_threads_restore_settings():
    expected = get_precision_settings()
    first_context, second_context = use_deterministic_kernels(True), use_deterministic_kernels(True)
    first_context.__enter__(), second_context.__enter__()
    first_context.__exit__(None, None, None), second_context.__exit__(None, None, None)
    assert get_precision_settings() == expected


def test_evaluate_on_gpu_leaves_global_precision_effective(gpu):
    images, labels = generate_labeled_images(build_small_network(), 2)
    expected = get_precision_settings()
    with gpu("cuda"):
        model = build_small_network().to("cuda")
        evaluate(model, images, labels, attack=Square(), defense=GCD(), queries=4)
        defend(model, GCD())(images)
    assert get_precision_settings() == expected
    BACKENDS.fp32_precision = "ieee"
    assert get_tf32_operations() == ()
    BACKENDS.fp32_precision = "tf32"
    assert get_tf32_operations() == ("convolutions", "products")
