"""Each input to `evaluate` gives the rows of its canonical form, or an error."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from api_helpers import OutputWrapper, compute_rows
from torch import nn
from torch.utils.data import TensorDataset
from toy_models import ConstantModel, build_small_network, create_generator, generate_labeled_images

from gcdbench import audit, evaluate
from gcdbench.attacks import Square
from gcdbench.defenses import GCD, FeatureNoise, OutputNoise


def test_evaluate_every_array_type_gives_same_rows(net, data):
    pixels = (255 * data[0]).to(torch.uint8)
    images = pixels / 255
    labels = net(images.double()).argmax(1)
    expected = compute_rows(net, images, labels)
    input_variants = [
        (pixels, labels),
        (pixels.numpy(), labels.numpy()),
        (pixels.numpy() / 255, labels.tolist()),
        (list(images), labels[:, None].float()),
        (images.clone().requires_grad_(), labels.int()),
        (images.to(memory_format=torch.channels_last), labels),
        (TensorDataset(images, labels),),
    ]
    for arguments in input_variants:
        assert compute_rows(net, *arguments).equals(expected)
    assert torch.equal(images, pixels / 255)


@pytest.mark.parametrize(
    ("corrupt_data", "message"),
    [
        (lambda x, y: (255 * x, y), r"must be in \[0,1\]"),
        (lambda x, y: (x - 0.5, y), "normalization"),
        (lambda x, y: (x * torch.nan, y), r"must be in \[0,1\]"),
        (lambda x, y: (x.permute(0, 2, 3, 1), y), "channels last"),
        (lambda x, y: (x[0], y), "missing axis"),
        (lambda x, y: (x[:, :1], y), "does not take 1×8×8"),
        (lambda x, y: (x.long(), y), "uint8 or floats"),
        (lambda x, y: (x, y + 10), "classes are 0 to 9"),
        (lambda x, y: (x, y - 10), "from 0 up"),
        (lambda x, y: (x, y + 0.5), "class indices"),
        (lambda x, y: (x, y[1:]), "There are 12 images"),
        (lambda x, y: (x[:0], y[:0]), "no images"),
        (lambda x, y: (x, None), "Give labels"),
        (lambda x, y: (x[:1, :, :1, :1].expand(1, 3, 4000, 4000), y[:1]), "may hold"),
    ],
)
def test_evaluate_invalid_data_is_refused(net, data, corrupt_data, message):
    with pytest.raises(ValueError, match=message):
        evaluate(net, *corrupt_data(*data))


def test_evaluate_random_transforms_are_refused(net, data):
    class AugmentedDataset(TensorDataset):
        def __getitem__(self, index):
            return torch.rand(3, 8, 8), 0

    with pytest.raises(ValueError, match="random transforms"):
        evaluate(net, AugmentedDataset(*data))


def test_evaluate_all_misclassified_attacks_nothing(net, data):
    with pytest.warns(UserWarning, match="labels that start at 1"):
        result = evaluate(net, data[0], (data[1] + 1) % 10)
    assert result.summary["attacked"] == 0
    assert np.isnan(result.asr)
    assert torch.equal(result.adversarial, data[0])


def test_evaluate_near_chance_accuracy_warns(net):
    images, _ = generate_labeled_images(net, 100)
    with pytest.warns(UserWarning, match="class order, the normalization and the weights"):
        evaluate(net, images, torch.arange(100) % 10, queries=1)


def test_evaluate_train_mode_model_runs_in_eval_mode_and_is_restored(data):
    model = nn.Sequential(nn.BatchNorm2d(3), build_small_network(), nn.Dropout()).double().train()
    model[0].weight.requires_grad_(False)
    training_modes, weights = (
        [module.training for module in model.modules()],
        deepcopy(model.state_dict()),
    )
    expected = compute_rows(deepcopy(model).eval(), *data, defense=GCD())
    assert compute_rows(model, *data, defense=GCD()).equals(expected)
    assert [module.training for module in model.modules()] == training_modes
    assert all(torch.equal(weights[key], value) for key, value in model.state_dict().items())
    assert [parameter.requires_grad for parameter in model.parameters()] == [False] + [True] * 5
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    "wrap_output",
    [
        lambda z: (z, None),
        lambda z: {"features": -z, "logits": z},
        lambda z: {"out": z},
        lambda z: SimpleNamespace(logits=z),
    ],
)
def test_evaluate_logits_in_container_give_same_rows(net, data, wrap_output):
    assert compute_rows(OutputWrapper(net, wrap_output), *data, defense=GCD()).equals(
        compute_rows(net, *data, defense=GCD())
    )


@pytest.mark.parametrize("defense", [None, GCD(), OutputNoise()], ids=str)
def test_evaluate_undeclared_probabilities_are_refused(net, data, defense):
    model = OutputWrapper(net, lambda z: z.softmax(1))
    with pytest.raises(ValueError, match="outputs='probabilities'"):
        compute_rows(model, *data, defense=defense)
    declared_rows = compute_rows(model, *data, defense=defense, outputs="probabilities")
    log_probability_model = OutputWrapper(net, lambda z: z.log_softmax(1))
    assert declared_rows.equals(compute_rows(log_probability_model, *data, defense=defense))


def test_evaluate_in_place_model_leaves_images_unchanged(net, data):
    class InPlaceModel(OutputWrapper):
        def forward(self, images):
            return self.network(images.mul_(2) / 2)

    assert compute_rows(InPlaceModel(net, None), *data, defense=GCD()).equals(
        compute_rows(net, *data, defense=GCD())
    )


@pytest.mark.parametrize("class_count", [2, 3, 21_000])
@pytest.mark.parametrize("defense", [None, GCD(), GCD(jacobian="head")], ids=str)
def test_evaluate_any_class_count_succeeds(class_count, defense):
    network = build_small_network(class_count)
    result = evaluate(
        network,
        *generate_labeled_images(network, 6),
        defense=defense,
        attack=Square(eps=0.3),
        queries=20,
    )
    assert result.asr > 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_evaluate_half_precision_respects_eps(dtype):
    network = build_small_network().to(dtype)
    images, labels = generate_labeled_images(network, 6)
    result = evaluate(network, images, labels, defense=GCD(), attack=Square(eps=0.1), queries=10)
    assert result.asr > 0
    assert result.adversarial.dtype == torch.float32
    assert (result.adversarial - images).abs().max() <= 0.1 * (1 + 1e-5)


@pytest.mark.parametrize(
    ("wrap_output", "defense", "message"),
    [
        (lambda z: z[:, :1], None, "single logit"),
        (lambda z: torch.stack([z, z], 2), None, r"\[N,K\]"),
        (lambda z: z * torch.nan, None, "NaN"),
        (lambda z: z.detach(), GCD(), "needs gradients"),
        (lambda z: z[:, :5].repeat(1, 4), GCD(jacobian="head"), "nn.Linear with 20 outputs"),
    ],
)
def test_evaluate_invalid_model_is_refused(net, data, wrap_output, defense, message):
    with pytest.raises(ValueError, match=message):
        evaluate(OutputWrapper(net, wrap_output), *data, defense=defense)


def test_evaluate_nan_during_attack_raises():
    class NanOnPerturbedModel(ConstantModel):
        def forward(self, images):
            return super().forward(images) + 0 / (images == 0.5).all()

    with pytest.raises(ValueError, match="NaN"):
        evaluate(NanOnPerturbedModel([0.0, 2.0]), torch.full((2, 1, 4, 4), 0.5), [1, 1])


@pytest.mark.parametrize(
    "defense", [GCD(), GCD(jacobian="head"), FeatureNoise(layer="features", sigma=1)], ids=str
)
def test_evaluate_function_with_white_box_defense_is_refused(net, data, defense):
    with pytest.raises(ValueError, match="not a plain function"):
        evaluate(lambda x: net(x.double()), *data, defense=defense)


def test_evaluate_tiny_eps_succeeds():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)).double()
    images = 0.5 + torch.rand(1, 1, 4, 4, generator=create_generator()) / 2
    with torch.no_grad():
        model[1].weight.copy_(torch.tensor([[0.0], [1.0]]))
        model[1].bias.copy_(torch.tensor([images.sum() + 1e-4, 0]))
    assert evaluate(model, images, [0], attack=Square(eps=1e-4), queries=50).asr == 100


@pytest.mark.parametrize(
    ("create_settings", "message"),
    [
        (lambda: Square(eps=12.75), "eps=0.05"),
        (lambda: Square(eps=-1), "greater than or equal to 0"),
        (lambda: Square(eps="8/0"), "divides by zero"),
        (lambda: Square(epsilon=0.1), "Did you mean 'eps'"),
        (lambda: GCD(solver="scipy"), "trust_constr"),
    ],
)
def test_settings_invalid_value_is_refused(create_settings, message):
    with pytest.raises(ValueError, match=message):
        create_settings()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": [Square()]}, "`attacks` must be a mapping"),
        ({"attacks": {"square": Square()}, "eps": "8/255"}, r"attacks\['square'\] has eps=0.05"),
    ],
)
def test_audit_invalid_attacks_are_refused(net, data, options, message):
    with pytest.raises(ValueError, match=message):
        audit(net, *data, **options)


def test_audit_eps_equal_to_that_of_attacks_is_accepted(net, data):
    options = {"attacks": {"square": Square(eps=8 / 255)}, "queries": 1, "white_box": False}
    (run,) = audit(net, *data, eps="8/255", **options).runs
    assert run.manifest["threat"]["eps"] == 8 / 255


def test_settings_fraction_string_is_parsed():
    assert Square(eps="8/255").eps == 8 / 255
