"""Every method produces the same rows on a GPU as on the CPU. A missing GPU is emulated."""

from functools import cache

import commands
import pytest
import torch
from pandas.testing import assert_frame_equal
from torch import nn
from toy_models import (
    RecordingModel,
    build_small_network,
    generate_labeled_images,
    get_required_options,
    load_defense_config,
)

from gcdbench import audit, defend, evaluate, price
from gcdbench.attacks import Square
from gcdbench.cli.catalog import list_available_configs
from gcdbench.cli.compose import compose_job
from gcdbench.defenses import GCD, FeatureNoise
from gcdbench.runtime.devices import use_deterministic_kernels

SHORT_RUN_OPTIONS = {"attack": Square(eps=0.05), "queries": 6}


@cache
def get_sample_data():
    return generate_labeled_images(build_small_network(), 4)


def test_emulated_device_invalid_operations_raise(gpu):
    with gpu("mps"):
        device_tensor, host_tensor = torch.ones(2, device="mps"), torch.ones(2)
        assert (device_tensor[torch.tensor([0])] + 1).device.type == "mps"
        for invalid_operation in (
            lambda: device_tensor + host_tensor,
            lambda: host_tensor[device_tensor > 0],
            device_tensor.numpy,
            device_tensor.double,
        ):
            with pytest.raises((RuntimeError, TypeError)):
                invalid_operation()


@pytest.mark.parametrize(
    "attack_name", sorted(set(list_available_configs("attack", None)) - {"none"})
)
def test_evaluate_each_attack_on_gpu_matches_cpu(gpu, attack_name):
    attack = compose_job(f"attack={attack_name}").attack
    surrogates = [nn.Sequential(nn.Tanh(), build_small_network())]
    options = {"attack": attack, "queries": 12 * attack.repeats, "surrogates": surrogates}
    options |= get_required_options(attack) if attack.needs != "surrogates" else {}
    options["queries"] += attack.count_shared_queries(40)
    expected = evaluate(build_small_network(), *get_sample_data(), **options).rows
    with gpu("cuda"):
        result = evaluate(build_small_network(), *get_sample_data(), device="cuda", **options)
        assert result.adversarial.device.type == "cpu"
    assert_frame_equal(result.rows, expected)


@pytest.mark.parametrize("device_type", ["cuda", "mps"])
@pytest.mark.parametrize("defense_name", sorted(list_available_configs("defense", None)))
def test_evaluate_and_defend_each_defense_on_gpu_match_cpu(gpu, defense_name, device_type):
    defense = load_defense_config(defense_name)
    if isinstance(defense, FeatureNoise):
        defense = FeatureNoise(layer="features", sigma=0.01)
    expected = evaluate(
        build_small_network(), *get_sample_data(), defense=defense, **SHORT_RUN_OPTIONS
    ).rows
    expected_scores = defend(build_small_network(), defense, seed=0)(get_sample_data()[0])
    with gpu(device_type):
        model, images = build_small_network().to(device_type), get_sample_data()[0].to(device_type)
        assert_frame_equal(
            evaluate(
                model, images, get_sample_data()[1], defense=defense, **SHORT_RUN_OPTIONS
            ).rows,
            expected,
        )
        served_scores = defend(model, defense, seed=0)(images)
        assert served_scores.device.type == ("cpu" if device_type == "mps" else device_type)
        assert torch.allclose(served_scores.cpu(), expected_scores, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("device_type", ["cuda", "mps"])
def test_audit_price_and_evidence_on_gpu_match_cpu(gpu, device_type):
    options = {"defenses": {"gcd": GCD()}, "eps": 0.05, "queries": 4, "bits": 8}
    expected = audit(build_small_network(), *get_sample_data(), **options).verdicts.asr
    with gpu(device_type):
        model = build_small_network().to(device_type)
        assert audit(model, *get_sample_data(), **options).verdicts.asr.equals(expected)
        assert price(model, *get_sample_data(), defense=GCD())["acc_drop"] == 0
        evidence = evaluate(
            model, *get_sample_data(), targeted=True, attack=Square(eps=0.3), queries=20
        ).evidence
        assert evidence.check(model).fooled_share.min() == 1


@pytest.mark.parametrize("device_type", ["cuda", "mps"])
def test_evaluate_function_receives_images_on_given_device(gpu, device_type):
    with gpu(device_type):
        model = build_small_network().to(device_type)

        def compute_scores(images):
            return model(images).softmax(1)

        with pytest.raises(ValueError, match="give device"):
            evaluate(compute_scores, *get_sample_data(), outputs="probabilities")
        assert (
            evaluate(
                compute_scores,
                *get_sample_data(),
                outputs="probabilities",
                device=device_type,
                **SHORT_RUN_OPTIONS,
            ).asr
            > 0
        )
        assert defend(compute_scores, None, outputs="probabilities")(
            get_sample_data()[0].to(device_type)
        ).shape == (
            4,
            10,
        )


@pytest.mark.parametrize("device_type", ["cuda", "mps"])
def test_cli_on_gpu_matches_cpu(gpu, device_type, user_directory):
    overrides = "defense=gcd", "precision=float32", "samples=4", "queries=6", "attack.eps=0.1"
    assert commands.run_cli(*overrides, "device=cpu", "results_dir=cpu") == 0
    with gpu(device_type):
        assert commands.run_cli(*overrides, f"device={device_type}", "save_adversarial=true") == 0
        assert (
            commands.run_cli(
                *overrides, f"device={device_type}", "angles=true", "results_dir=angles"
            )
            == 0
        )
    assert commands.read_rows() == commands.read_rows("cpu")


def test_evaluate_copies_model_only_to_another_device(gpu):
    with gpu("cuda"):
        host_model, device_model = (
            RecordingModel(build_small_network()),
            RecordingModel(build_small_network()).to("cuda:0"),
        )
        for model in (host_model, device_model):
            evaluate(model, *get_sample_data(), device="cuda", **SHORT_RUN_OPTIONS)
        assert host_model.count == 0 < device_model.count
        assert next(host_model.parameters()).device.type == "cpu"


def test_evaluate_float64_model_on_mps_raises(gpu, net):
    with gpu("mps"), pytest.raises(ValueError, match="no float64"):
        evaluate(net, *get_sample_data(), device="mps")


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_deterministic_kernels_exact_overrides_global_precision(precision, monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(torch.backends, "fp32_precision", precision)
    monkeypatch.setattr(cudnn, "benchmark", True)
    initial_precision = cudnn.conv.fp32_precision
    with use_deterministic_kernels(exact=True):
        assert (cudnn.conv.fp32_precision, cudnn.benchmark) == ("ieee", False)
    assert (cudnn.conv.fp32_precision, cudnn.benchmark) == (initial_precision, True)


class MemoryLimitedModel(RecordingModel):
    """Raises `error` for more than `max_batch_size` images that require gradients."""

    def __init__(self, network, max_batch_size, error):
        super().__init__(network)
        self.max_batch_size, self.error, self.failure_count = max_batch_size, error, 0

    def forward(self, images):
        if images.requires_grad and len(images) > self.max_batch_size:
            self.failure_count += 1
            raise self.error
        return super().forward(images)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")], ids=repr
)
def test_batcher_out_of_memory_halves_batch_size(net, data, error):
    model, options = MemoryLimitedModel(net, 3, error), {"defense": GCD(), **SHORT_RUN_OPTIONS}
    result = evaluate(model, *data, **options)
    assert result.rows.equals(evaluate(net, *data, **options).rows)
    assert 0 < model.failure_count <= 2
    assert result.calls["evaluated"] == model.count
    with pytest.raises(ValueError, match="out of memory"):
        evaluate(MemoryLimitedModel(net, 0, error), *data, **options)
