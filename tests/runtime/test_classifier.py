"""Any output format or batch constraint gives the plain model's rows, or an error with a hint."""

from collections import namedtuple

import pytest
import torch
import torchscript
from api_helpers import WEAK_ATTACK, OutputWrapper, compute_rows
from torch import nn
from toy_models import RecordingModel, build_small_network, generate_labeled_images

from gcdbench import defend, evaluate, price
from gcdbench.attacks import RayS, Square
from gcdbench.defenses import AAA, GCD, FeatureNoise, LabelOnly
from gcdbench.runtime.classifier import Classifier

FeaturesAndScores = namedtuple("Pair", ["hidden", "scores"])


class CustomForwardModel(nn.Module):
    def __init__(self, network, run_forward):
        super().__init__()
        self.network, self.run_forward = network, run_forward

    def forward(self, images):
        return self.run_forward(self.network, images)


def build_feature_forward(pack_outputs):
    def run_forward(net, images):
        features = net.head[:2](net.features(images))
        return pack_outputs(features, net.head[2](features))

    return run_forward


@pytest.mark.parametrize(
    ("pack_outputs", "outputs"),
    [
        (lambda features, z: (features, z), None),
        (lambda features, z: [z, features], None),
        (lambda features, z: FeaturesAndScores(features, z), None),
        (lambda features, z: (z.argmax(1), z.softmax(1), z), None),
        (lambda features, z: (z.sum(), {"maps": [features.view(-1, 8, 4, 4)], "out": z}), None),
        (lambda features, z: {"label": z.argmax(1), "p": z.softmax(1)}, "probabilities"),
        (lambda features, z: (-z, z), "logits:1"),
        (lambda features, z: {"logits": -z, "heads": [z]}, "logits:heads.0"),
        (lambda features, z: z.squeeze(), None),
        (lambda features, z: (features.squeeze(), z.squeeze()), None),
        (lambda features, z: list(z), None),
        (lambda features, z: torch.cat([z, z[:, :1] - torch.inf], 1), None),
    ],
)
def test_classifier_nested_outputs_selects_logits(net, data, pack_outputs, outputs):
    model = CustomForwardModel(net, build_feature_forward(pack_outputs))
    assert compute_rows(model, *data, outputs=outputs).equals(compute_rows(net, *data))
    scores = defend(model, GCD(), outputs=outputs)(data[0][:1])
    assert scores.argmax(1) == data[1][0]


def compute_top_three_scores(z):
    top_scores, top_classes = z.softmax(1).topk(3)
    return torch.zeros_like(z).scatter(1, top_classes, top_scores)


@pytest.mark.parametrize(
    ("transform_logits", "outputs", "message"),
    [
        (lambda z: (z, -z), None, r"0: \[4, 10\], 1: \[4, 10\].*outputs='logits:1'"),
        (lambda z: (z, z[:, 0]), None, "several outputs"),
        (lambda z: (z, -z), "logits:2", r"it has \['0', '1'\]"),
        (lambda z: z.softmax(1).topk(3), "probabilities", "scatter"),
        (lambda z: z.softmax(1).max(1), "probabilities", "scatter"),
        (lambda z: compute_top_three_scores(z / 9), None, "outputs='probabilities'"),
        (lambda z: 100 * z.softmax(1), None, "percentages"),
        (lambda z: z.sigmoid(), None, r"only values in \[0,1\]"),
        (lambda z: z.topk(3).indices, None, "integers"),
        (lambda z: z[:, 0].sigmoid(), None, "'probabilities' for a sigmoid"),
        (lambda z: [{"cat": 0.9} for _ in z], "probabilities", "a score for every class"),
        (lambda z: ["cat" for _ in z], None, "one class index"),
        (lambda z: None, None, "must return numbers"),
        (lambda z: z.argmax(1) + 10, "class_of_10", "not one of 0 to 9"),
        (lambda z: z - torch.inf, None, "infinite"),
        (lambda z: z, "probabilities", "declare outputs=logits"),
        (lambda z: z, "scores", "must be 'logits', 'probabilities', or"),
    ],
)
def test_classifier_ambiguous_outputs_raise_with_hint(
    net, data, transform_logits, outputs, message
):
    with pytest.raises(ValueError, match=message):
        evaluate(OutputWrapper(net, transform_logits), *data, outputs=outputs)


@pytest.mark.parametrize("defense", [None, GCD(), GCD(jacobian="head")], ids=str)
def test_classifier_single_logit_or_sigmoid_has_two_classes(defense):
    single_logit_model, two_class_model = (
        build_small_network(1).double(),
        build_small_network(2).double(),
    )
    with torch.no_grad():
        for two_class_weight, single_logit_weight in zip(
            two_class_model.parameters(), single_logit_model.parameters(), strict=True
        ):
            two_class_weight.copy_(
                single_logit_weight
                if len(single_logit_weight) > 1
                else torch.cat([0 * single_logit_weight, single_logit_weight])
            )
    data = generate_labeled_images(two_class_model, 8)
    options = {"defense": defense, "attack": Square(eps=0.1), "queries": 15}
    expected = evaluate(two_class_model, *data, **options).rows
    assert expected.success.any()
    assert evaluate(single_logit_model, *data, outputs="logits", **options).rows.equals(expected)
    sigmoid_model = OutputWrapper(single_logit_model, lambda z: z.sigmoid().squeeze())
    assert evaluate(sigmoid_model, *data, outputs="probabilities", **options).rows.equals(expected)


@pytest.mark.parametrize("outputs", [None, "class_of_10"])
def test_classifier_class_index_output_matches_label_only(net, data, outputs):
    low_label_mask = data[1] < data[1].median()  # so that predictions exceed the labels
    options = {
        "images": data[0][low_label_mask],
        "labels": data[1][low_label_mask],
        "attack": RayS(),
        "queries": 40,
    }
    expected = evaluate(net, defense=LabelOnly(), **options)
    result = evaluate(OutputWrapper(net, lambda z: z.argmax(1)), outputs=outputs, **options)
    assert expected.evidence.scores.argmax(1).max() > options["labels"].max() + 1
    assert result.rows.equals(expected.rows)


def test_gcd_masked_classes_preserves_label(net, data):
    masked_model = OutputWrapper(
        net, lambda z: z.masked_fill(z < z.amax(1, keepdim=True) - 1, -torch.inf)
    )
    assert torch.equal(defend(masked_model, GCD())(data[0]).argmax(1), data[1])


def build_fixed_size_forward(fixed_size):
    def run_forward(net, images):
        assert len(images) == fixed_size
        return net(images)

    return run_forward


@pytest.mark.parametrize(
    ("fixed_size", "batch_size"), [(1, None), (4, None), (8, None), (5, 5), (3, 3)]
)
def test_batcher_fixed_batch_size_matches_plain_rows(net, data, fixed_size, batch_size):
    model, options = (
        CustomForwardModel(net, build_fixed_size_forward(fixed_size)),
        {"defense": GCD(), "batch_size": batch_size},
    )
    assert compute_rows(model, *data, **options).equals(compute_rows(net, *data, **options))
    assert price(model, *data, **options)["acc_drop"] == 0


def test_classifier_wrong_input_layout_raises_with_hint(net, data):
    with pytest.raises(ValueError, match=r"permute\(0, 2, 3, 1\).*batch_size"):
        evaluate(CustomForwardModel(net, lambda net, x: net(x.permute(0, 3, 1, 2))), *data)


def test_batcher_model_error_is_propagated(net, data):
    def run_forward(net, images):
        if model.count > 40:
            raise RuntimeError("broken")
        return net(images)

    model = RecordingModel(CustomForwardModel(net, run_forward))
    with pytest.raises(RuntimeError, match="broken"):
        compute_rows(model, *data)


BATCH_DEPENDENT_FORWARDS = {
    "mean": lambda net, x: net(x) - 0.8 * net(x).mean(0),
    "earlier images": lambda net, x: net(x) + 0.5 * net(x[:1]),
    "peak": lambda net, x: net(x / x.max()),
}


@pytest.mark.parametrize("forward_name", BATCH_DEPENDENT_FORWARDS)
def test_classifier_batch_dependent_module_runs_single_images(net, data, forward_name):
    model = CustomForwardModel(net, BATCH_DEPENDENT_FORWARDS[forward_name])
    single_image_model = CustomForwardModel(
        model, lambda model, x: torch.cat([model(image) for image in x.split(1)])
    )
    assert compute_rows(model, *data).equals(compute_rows(single_image_model, *data))
    assert not Classifier(model, data[0][:4]).random


def test_evaluate_batch_dependent_function_confirms_on_single_images(net, data):
    def compute_logits(images):
        z = net(images.double())
        is_perturbed = not torch.isin(images, data[0]).all()
        return z.roll(1, 1) if is_perturbed and len(images) > 1 else z

    evidence = evaluate(compute_logits, *data, attack=Square(eps=0.1), queries=5).evidence
    assert len(evidence.goal) > 0
    assert (net(evidence.adversarial.double()).argmax(1) != evidence.goal).all()


def test_classifier_batch_dependent_model_without_single_images_raises(net, data):
    model = nn.Sequential(net, nn.BatchNorm1d(10, track_running_stats=False).double())
    with pytest.raises(ValueError, match="mixes the images of a batch and takes none alone"):
        evaluate(model, *data)


def test_classifier_declared_attributes_are_trusted(net, data):
    recorder = RecordingModel(net)

    def serve_scores(images):
        return recorder(images.double()).softmax(1).numpy()

    serve_scores.outputs, serve_scores.deterministic = "probabilities", True
    result = evaluate(serve_scores, *data, attack=WEAK_ATTACK, queries=20)
    assert result.rows.equals(compute_rows(net, *data))
    assert recorder.count == result.calls["billed"] + result.calls["clean"]
    net.deterministic = False
    assert compute_rows(net, *data).confirm_draws.any()


def quantize_to_int8(net):
    return torch.ao.quantization.quantize_dynamic(net, {nn.Linear})


MODELS_WITHOUT_GRADIENTS = {
    "rounds": lambda net: CustomForwardModel(net, lambda net, x: net((255 * x).round() / 255)),
    "casts": lambda net: CustomForwardModel(net, lambda net, x: net((255 * x).byte() / 255)),
    "NumPy": lambda net: CustomForwardModel(net, lambda net, x: net(torch.from_numpy(x.numpy()))),
    "int8": quantize_to_int8,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_name", MODELS_WITHOUT_GRADIENTS)
def test_gcd_without_gradients_raises_with_valid_hint(data, model_name):
    model = MODELS_WITHOUT_GRADIENTS[model_name](build_small_network())
    with pytest.raises(ValueError, match=r"needs gradients, but .*gcd_fast"):
        compute_rows(model, *data, defense=GCD())
    assert compute_rows(model, *data, defense=GCD(jacobian="head")).attacked.any()
    headless_model = OutputWrapper(model, lambda z: z[:, :9])
    for defense in (GCD(), GCD(jacobian="head")):
        with pytest.raises(ValueError, match="only scores"):
            defend(headless_model, defense)(data[0])
    assert defend(headless_model, AAA())(data[0]).shape == (12, 9)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_evaluate_scripted_compiled_and_exported_modules_match_plain_rows(net, data):
    dynamic_shapes = ({0: torch.export.Dim("batch")},)
    exported_model = torch.export.export(
        net, (data[0].double(),), dynamic_shapes=dynamic_shapes
    ).module()
    compiled_model, noise_defense = (
        torch.compile(net, backend="aot_eager"),
        FeatureNoise(layer="features", sigma=0.01),
    )
    options = {"attack": Square(eps=0.05), "queries": 6}
    expected = evaluate(net, *data, defense=GCD(), **options).rows
    scripted_model = torchscript.script(net)
    for model in (
        scripted_model,
        torchscript.freeze(scripted_model),
        compiled_model,
        nn.Sequential(nn.Dropout(), exported_model),
    ):
        assert evaluate(model, *data, defense=GCD(), **options).rows.equals(expected)
    assert compute_rows(compiled_model, *data, defense=noise_defense).equals(
        compute_rows(net, *data, defense=noise_defense)
    )
    with pytest.raises(ValueError, match="Give the plain module"):
        compute_rows(exported_model, *data, defense=noise_defense)
