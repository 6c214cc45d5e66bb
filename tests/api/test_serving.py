"""`defend` as an ordinary module, and saved evidence."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torchscript
from torch import nn
from toy_models import build_small_network, generate_labeled_images

from gcdbench import Evidence, defend, evaluate
from gcdbench.attacks import Square
from gcdbench.defenses import AAA, GCD, FeatureNoise, InputNoise, OutputNoise
from gcdbench.runtime.backends.onnx_runtime import backend, session


@pytest.mark.parametrize(
    "defense", [GCD(), GCD(jacobian="head"), AAA(), FeatureNoise(layer="features", sigma=0)]
)
def test_served_scores_are_equal_in_every_mode_and_thread(net, data, defense):
    images, served_model = data[0], defend(net, defense)
    expected = served_model(images)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(served_model(images.clone()), expected)
            assert torch.equal(defend(net, defense)(images), expected)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(defend(net, defense), images.split(1)))
    assert torch.allclose(torch.cat(answers), expected, atol=1e-6)
    assert torch.equal(pickle.loads(pickle.dumps(served_model))(images), expected)


def test_defend_leaves_original_model_unchanged(data):
    model = build_small_network().train()
    served_model = defend(model, GCD()).double()
    assert served_model(data[0].double()).dtype == torch.float64
    assert not served_model.train().training
    assert model.training
    assert all(
        parameter.requires_grad and parameter.dtype == torch.float32
        for parameter in model.parameters()
    )


class CachingModel(nn.Module):
    """Creates a constant in its first forward pass, and stores the features of its last."""

    def __init__(self):
        super().__init__()
        self.network, self.shift = build_small_network(), None

    def forward(self, images):
        if self.shift is None:
            self.shift = torch.zeros(1).to(images.device)
        self.features = self.network.features(images + self.shift)
        return self.network.head(self.features)


def test_model_with_cached_tensors_is_served_before_and_after_run(data):
    model, expected = CachingModel(), defend(build_small_network(), GCD())(data[0])
    for _ in range(2):
        served_model = pickle.loads(pickle.dumps(defend(model, GCD())))
        assert torch.equal(served_model(data[0]), expected)
        evaluate(model, *data, defense=GCD(), queries=1)


def build_exportable_network(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 40, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 9)
    return nn.Sequential(*layers)


def warm_up_model(served_model, images):
    served_model(images)
    assert any(served_model._classifier._backend.compiled.values())
    return served_model


@pytest.fixture
def immediate_export(monkeypatch):
    monkeypatch.setattr(backend, "EXPORT_FLOPS", -1e12)


WEIGHT_UPDATES = {
    "load": lambda s, new: s.model.load_state_dict(new.state_dict()),
    "assign": lambda s, new: s.model.load_state_dict(new.state_dict(), assign=True),
    "data in place": lambda s, new: s.model[4].weight.data.copy_(new[4].weight),
    "data": lambda s, new: setattr(s.model[4].weight, "data", new[4].weight.data),
    "one value": lambda s, new: s.model[4].weight.numpy().put(-1, 500),
    "shared memory": lambda s, new: s.share_memory().model[4].bias.data.copy_(new[4].bias),
    "layer": lambda s, new: s.model.__setitem__(4, nn.Linear(40, 5)),
    "model": lambda s, new: setattr(s, "model", new),
    "precision": lambda s, new: s.model.double()[4].bias.data.copy_(new[4].bias),
}


@pytest.mark.parametrize("defense", [GCD(), GCD(jacobian="head")], ids=str)
@pytest.mark.parametrize("update_name", WEIGHT_UPDATES)
def test_weight_update_applies_to_next_request(data, defense, update_name, immediate_export):
    served_model = warm_up_model(defend(build_exportable_network(), defense), data[0])
    previous_scores = served_model(data[0])
    WEIGHT_UPDATES[update_name](served_model, build_exportable_network(1))
    expected = defend(served_model.model, defense, fast=False)(data[0])
    assert previous_scores.shape != expected.shape or not torch.allclose(
        previous_scores, expected, atol=1e-3
    )
    assert torch.allclose(served_model(data[0]), expected, atol=1e-4)


def test_unchanged_weights_are_exported_once(data, immediate_export):
    served_model = warm_up_model(defend(build_exportable_network(), None), data[0])
    sessions = dict(served_model._classifier._backend.compiled)
    assert (
        warm_up_model(served_model.eval().to("cpu"), data[0])._classifier._backend.compiled
        == sessions
    )


def run_in_fork(function):
    parent_connection, child_connection = multiprocessing.Pipe()
    child_process = multiprocessing.get_context("fork").Process(
        target=lambda: child_connection.send(function())
    )
    child_process.start()
    has_result = parent_connection.poll(20)
    child_process.kill()
    child_process.join()
    assert has_result, "the child hangs"
    return parent_connection.recv()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_forked_workers_respond_with_independent_noise(data, immediate_export, monkeypatch):
    monkeypatch.setattr(session, "LARGE_MODEL_BYTES", 0)
    images = data[0].repeat(100, 1, 1, 1)  # enough for PyTorch to use its threads
    torch.set_num_threads(2)
    try:
        served_model = warm_up_model(defend(build_exportable_network(), OutputNoise()), images)
        served_model(images[:1])
        first_scores, second_scores = (
            run_in_fork(lambda: [served_model(x)[0].tolist() for x in (images, images[:1])])
            for _ in range(2)
        )
    finally:
        torch.set_num_threads(1)
    assert first_scores[0] != second_scores[0]
    assert first_scores[1] != second_scores[1]


MODULE_FORMS = {
    "scripted": lambda net, x: torchscript.script(net),
    "traced": lambda net, x: torchscript.trace(net, x),
    "frozen": lambda net, x: torchscript.freeze(torchscript.script(net)),
    "compiled": lambda net, x: torch.compile(net, backend="aot_eager"),
    "exported for 5 images": lambda net, x: torch.export.export(net, (x[:5],)).module(),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("form_name", MODULE_FORMS)
def test_every_module_form_matches_plain_module(data, form_name):
    images, plain_module = data[0], build_small_network()
    model = MODULE_FORMS[form_name](build_small_network(), images)
    for defense in (None, GCD(), GCD(jacobian="head")):
        served_model = defend(model, defense, batch_size=5)
        for batch in (images[:1], images, images, images[:7]):
            assert torch.allclose(
                served_model(batch), defend(plain_module, defense)(batch), atol=1e-4
            )


def test_torch_compile_of_defended_model_keeps_scores(data):
    served_model = defend(build_small_network(), GCD())
    compiled_model = torch.compile(nn.Sequential(served_model, nn.Identity()), backend="eager")
    assert torch.equal(compiled_model(data[0]), served_model(data[0]))


def test_noise_repeats_only_with_seed(net, data):
    images, served_model = data[0], defend(net, OutputNoise())
    replicas = [pickle.loads(pickle.dumps(served_model)) for _ in range(2)]
    assert not torch.equal(served_model(images), served_model(images))
    assert not torch.equal(replicas[0](images), replicas[1](images))
    assert torch.equal(*(defend(net, OutputNoise(), seed=1)(images) for _ in range(2)))


def test_normalized_images_raise(net, data):
    with pytest.raises(ValueError, match=r"in \[0,1\]"):
        defend(net, GCD())(data[0] - 0.5)


def test_saved_evidence_verifies_and_detects_tampering(net, data, tmp_path):
    result = evaluate(net, *data, attack=Square(eps=0.02), queries=50)
    result.evidence.save(tmp_path / "proof.safetensors")
    evidence = Evidence.load(tmp_path / "proof.safetensors")
    assert torch.equal(evidence.adversarial, result.adversarial[result.rows.success.tolist()])
    table = evidence.check(net)
    assert len(table) > 0
    assert table.in_threat_set.all()
    assert (table.fooled_share == 1).all()
    assert not replace(evidence, adversarial=evidence.clean).check(net).fooled_share.any()
    assert not replace(evidence, adversarial=1 - evidence.clean).check(net).in_threat_set.any()


def test_evidence_against_random_defense_has_high_success_rate(net, data):
    defense = InputNoise()
    evidence = evaluate(net, *data, defense=defense, queries=50).evidence
    assert evidence.check(net, defense).fooled_share.min() > 0.35


def test_empty_evidence_round_trips(net, data, tmp_path):
    evaluate(net, *data, attack=Square(eps=0), queries=1).evidence.save(tmp_path / "none")
    assert Evidence.load(tmp_path / "none").check(net).empty


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(
    "defense", [None, GCD(), AAA(), InputNoise(), FeatureNoise(layer="features", sigma=0.1)]
)
def test_cuda_rows_equal_cpu_rows(net, defense):
    images, labels = generate_labeled_images(net, 12)
    cpu_rows, cuda_rows = (
        evaluate(net, images, labels, defense=defense, queries=30, device=device).rows
        for device in ("cpu", "cuda")
    )
    assert cpu_rows.queries.equals(cuda_rows.queries)
    assert defend(net, defense).to("cuda")(images.cuda()).is_cuda
