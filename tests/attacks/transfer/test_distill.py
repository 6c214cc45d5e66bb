"""Distill: its pool, its accounting, its stored runs and its student."""

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from toy_models import (
    ConstantModel,
    RecordingModel,
    build_small_network,
    create_generator,
    generate_labeled_images,
)

from gcdbench import audit, evaluate
from gcdbench.attacks import EOT, Distill, Square
from gcdbench.attacks.transfer.student import compute_target_logits
from gcdbench.data.images import ArrayImages
from gcdbench.defenses import Blacklight, Chain, Gate, LabelOnly, OutputNoise
from gcdbench.engine.pool_selection import PoolSource
from gcdbench.engine.trial import AttackNotApplicableError, Trial
from gcdbench.errors import InputError
from gcdbench.models.public_model import DownloadError
from gcdbench.report.results import load_results_frame, select_current
from gcdbench.storage.store import Store

POOL = torch.rand(60, 3, 8, 8, generator=create_generator(1))
ATTACK = Distill(eps=0.05, iterations=3, epochs=1)
OPTIONS = {"pool": POOL, "public_model": build_small_network(classes=16), "queries": 50}
NAN_MODEL = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Threshold(2, torch.nan))


class QuotaGate(Gate):
    """Rejects a client's queries after the first `quota`."""

    quota: int

    def fingerprint(self, model, images):
        return images.flatten(1)[:, :1]

    def refuses(self, fingerprint, remembered):
        return len(remembered) >= self.quota


def run_distill(model, data, **options):
    return evaluate(model, *data, **{"attack": ATTACK} | OPTIONS | options)


def run_audit(model, data, directory, **options):
    defaults = {"attacks": {"distill": ATTACK}, "defenses": {"gate": Blacklight()}}
    return audit(model, *data, results_dir=directory, **defaults | OPTIONS | options)


def count_pool_queries(inputs):
    return int(torch.isin(torch.cat(inputs)[:, 0, 0, 0].float(), POOL[:, 0, 0, 0]).sum())


def test_distill_sends_pool_once_and_counts_it_for_each_image(net, data):
    model = RecordingModel(net)
    result = run_distill(model, data)
    assert result.rows.queries.eq(46).all() and result.rows.outside.eq(45).all()
    assert result.rows.first_queries.tolist() == (46 * result.rows.success).tolist()
    assert not result.rows.stopped.any()
    assert count_pool_queries(model.inputs) == 45
    assert result.trial.count_max_requests(12) == 45 + 12


@pytest.mark.parametrize("targeted", [False, True])
def test_distill_student_learns_classes_from_answers(net, data, targeted):
    public_model = build_small_network()
    public_model.head[-1] = torch.nn.Identity()
    options = {"pool": torch.rand(300, 3, 8, 8), "queries": 400, "public_model": public_model}
    options |= {"attack": Distill(eps=0.2, iterations=20, epochs=1), "targeted": targeted}
    unanswered_asr = run_distill(net, data, defense=QuotaGate(quota=0), **options).asr
    assert unanswered_asr == 0 and run_distill(net, data, **options).asr >= 75


@pytest.mark.parametrize(("quota", "rejected_count"), [(46, 0), (45, 1), (40, 6), (1, 45)])
def test_distill_final_query_follows_pool_in_same_history(net, data, quota, rejected_count):
    assert (
        run_distill(net, data, defense=QuotaGate(quota=quota)).rows.refused.eq(rejected_count).all()
    )


@pytest.mark.parametrize("defense", [OutputNoise(), Chain.of(Blacklight(), LabelOnly())], ids=repr)
def test_distill_noisy_or_hard_label_answers_give_valid_points(net, data, defense):
    rows = run_distill(net, data, defense=defense, bits=8).rows
    assert rows.queries.eq(46).all() and rows.outside.eq(45).all()


@pytest.mark.parametrize("shape", [(1, 8, 32), (3, 33, 17), (1, 1, 1)])
def test_distill_supports_gray_and_unusual_shapes(shape):
    network = build_small_network(channels=shape[0])
    data, pool = (
        generate_labeled_images(network, 3, shape),
        torch.rand(40, *shape, generator=create_generator(1)),
    )
    rows = run_distill(network, data, pool=pool, batch_size=2).rows
    assert rows.queries.eq(41).all() and rows.outside.eq(40).all()


def test_distill_constant_scores_give_valid_points(data):
    rows = run_distill(ConstantModel([0.0] * 10), (data[0], [0] * 12)).rows
    assert not rows.success.any() and rows.outside.eq(45).all()


def test_distill_leaves_public_model_and_global_generator_unchanged(net, data):
    weights = [weight.clone() for weight in OPTIONS["public_model"].parameters()]
    generator_state = torch.get_rng_state()
    run_distill(net, data)
    assert all(map(torch.equal, weights, OPTIONS["public_model"].parameters()))
    assert torch.equal(generator_state, torch.get_rng_state())


def test_pool_in_any_form_gives_same_images(data):
    pixels, dataset = (255 * POOL).byte(), ArrayImages(*data)
    labelled = TensorDataset(pixels, torch.arange(60))
    pictures = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in pixels]
    forms = [pixels.numpy(), list(pixels), iter(pixels), TensorDataset(pixels), labelled, pictures]
    forms += [DataLoader(labelled, 7, shuffle=True), [{"image": image} for image in pixels]]
    for pool in forms:
        images = PoolSource.from_arguments("unused", pool, dataset, 100).images
        assert torch.equal(images.load(torch.arange(len(images)).numpy()), pixels / 255)


@pytest.mark.parametrize(
    ("attacked_count", "held_out_count", "expected"),
    [(5, 0, [*range(59, 23, -1)]), (5, 30, [*range(29, 4, -1), *range(30, 41)])],
)
def test_pool_from_dataset_takes_held_out_images_last(attacked_count, held_out_count, expected):
    trial, dataset = (
        Trial(defense=Blacklight(), attack=ATTACK, queries=40),
        ArrayImages(POOL, [0] * 60),
    )
    source = PoolSource(OPTIONS["public_model"])
    trial = source.attach_pool(trial, dataset, attacked_count, held_out_count)
    assert trial.attack.pool.images.indices.tolist() == expected


def test_pool_excludes_attacked_and_repeated_images(net, data):
    pool = torch.cat([data[0], POOL[:33], POOL[:3]])
    assert run_distill(net, data, pool=pool).rows.queries.eq(34).all()


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"pool": None}, AttackNotApplicableError, "but has 0.*pool="),
        ({"pool": POOL[:31]}, AttackNotApplicableError, "at least 32 .* but has 31"),
        ({"queries": 35}, AttackNotApplicableError, "at least 36 queries"),
        ({"pool": POOL[..., :4]}, InputError, r"shape \[3, 8, 4\]"),
        ({"pool": 255 * POOL}, InputError, r"pool: Pixels must be in \[0,1\]"),
        ({"pool": "photos"}, InputError, "pool: Expected an array"),
        ({"public_model": 3}, InputError, "public_model must be"),
        ({"public_model": torch.nn.Identity()}, InputError, r"features \[N,F\]"),
        ({"public_model": NAN_MODEL}, InputError, "NaN or infinite"),
        ({"attack": EOT(attack=ATTACK)}, InputError, "Use Distill by itself"),
    ],
)
def test_distill_invalid_input_raises_before_any_pool_query(
    net, data, options, error_type, message
):
    model = RecordingModel(net)
    with pytest.raises(error_type, match=message):
        run_distill(model, data, **options)
    assert not model.inputs


def test_audit_unavailable_public_model_skips_distill(net, data, tmp_path, monkeypatch):
    attempts = []

    def fail_download(name):
        attempts.append(name)
        raise DownloadError("It cannot be downloaded.")

    monkeypatch.setattr("gcdbench.engine.pool_selection.load_public_model", fail_download)
    attacks = {"square": Square(), "distill": ATTACK}
    (run,) = run_audit(net, data, tmp_path, attacks=attacks, public_model="remote").runs
    assert (run.manifest["skipped"], attempts) == (["distill"], ["remote"])


def test_audit_counts_distill_without_surrogate_only_behind_gates(net, data, tmp_path):
    attacks = {"weak": Square(eps=0.05, p_init=0.01), "distill": ATTACK}
    defenses = {"none": None, "gate": Blacklight()}
    result = run_audit(net, data, tmp_path, attacks=attacks, defenses=defenses)
    _, square_run, distill_run = result.runs
    is_faster = square_run.rows.success & (square_run.rows.queries < 46)
    assert 0 < is_faster.sum() < 12 and distill_run.rows.stopped.equals(is_faster)
    assert distill_run.rows.queries.equals(square_run.rows.queries.where(is_faster, 46))
    expected_asr = 100 * (square_run.rows.success | distill_run.rows.success).mean()
    assert distill_run.rows.success.any()
    assert result.verdicts.asr["gate"] == pytest.approx(expected_asr)


def test_audit_key_covers_pool_and_public_model(net, data, tmp_path):
    def get_directory(**options):
        return run_audit(net, data, tmp_path, **options).runs[0].directory

    directory = get_directory()
    assert get_directory(pool=POOL[:45].clone()) == directory
    other_options = {"pool": POOL[1:]}, {"public_model": build_small_network(classes=15)}
    assert directory not in [get_directory(**options) for options in other_options]


def test_audit_earlier_pool_again_becomes_current(net, data, tmp_path):
    for pool in POOL, POOL[1:], POOL:
        (run,) = run_audit(net, data, tmp_path, pool=pool).runs
    (current_run,) = select_current(load_results_frame(Store(tmp_path)), "run").run
    assert current_run.directory == run.directory


def test_audit_repeated_does_not_retrain_student(net, data, tmp_path, monkeypatch):
    attacks = {"weak": Square(eps=0.05, p_init=0.01), "distill": ATTACK}
    rows = run_audit(net, data, tmp_path, attacks=attacks).runs[1].rows
    assert not rows.stopped.all()
    monkeypatch.delattr("gcdbench.engine.pool_queries.train_student")
    assert run_audit(net, data, tmp_path, attacks=attacks).runs[1].rows.equals(rows)


def test_audit_invalid_public_model_raises_before_any_run(net, data, tmp_path):
    options = {"attacks": {"square": Square(), "distill": ATTACK}, "public_model": "missing.pth"}
    options["defenses"] = {"none": None, "gate": Blacklight()}
    with pytest.raises(InputError, match="no file, directory or timm"):
        run_audit(lambda images: net(images.double()), data, tmp_path, **options)
    assert not Store(tmp_path).read_runs()


def test_audit_interrupted_in_pool_resumes_without_repeating_it(net, data, tmp_path):
    inputs, max_pool_queries = [], [20]

    def classify_images(images):
        if count_pool_queries([*inputs, images]) > max_pool_queries[0]:
            raise KeyboardInterrupt
        inputs.append(images.clone())
        return net(images.double())

    options = {"batch_size": 8, "defenses": {"gate": QuotaGate(quota=45)}}
    with pytest.raises(KeyboardInterrupt):
        run_audit(classify_images, data, tmp_path, **options)
    max_pool_queries[0] = 45
    rows = run_audit(classify_images, data, tmp_path, **options).runs[0].rows
    assert count_pool_queries(inputs) == 45
    assert rows.queries.eq(46).all() and rows.refused.eq(1).all()
    assert not list(tmp_path.rglob("*.journal"))


def test_target_logits_ignore_temperature_and_rank_zero_scores_last():
    logits = torch.randn(5, 4).double()
    expected = compute_target_logits(logits.softmax(1))
    assert torch.allclose(compute_target_logits((3 * logits).softmax(1)), expected, atol=1e-4)
    targets = compute_target_logits(torch.tensor([[1.0, 0, 0], [0.9999, 0.0001, 0]]))
    assert targets[0, 0] > targets[0, 1] == targets[0, 2] and targets[1, 1] > targets[1, 2]
