"""Complete evaluations of services on loopback, from Python and from the command line."""

import random
import shutil
from pathlib import Path

import pytest
import serve
import torch
from commands import DEFAULT_OVERRIDES, build_arguments, read_runs
from support.http_service import IMAGES, LABELS, decode_image, respond_with_scores

from gcdbench import Endpoint, audit, evaluate
from gcdbench.attacks import Distill, Square
from gcdbench.cli import main
from gcdbench.contract import build_pool_options
from gcdbench.defenses import InputNoise
from gcdbench.experiment.workload import estimate_workloads
from gcdbench.models import networks


def test_evaluate_unreliable_server_matches_local_module(start_server, capsys):
    class UnreliableHandler(serve.Handler):
        def do_POST(self):
            if (random_value := rng.random()) > 0.2:
                return super().do_POST()
            self.read_image()
            self.close_connection = True
            return self.send_error(rng.choice([429, 500, 503])) if random_value > 0.05 else None

        def log_error(self, *_):
            pass

    torch.manual_seed(0)
    network, rng = networks.resnet20().eval().requires_grad_(False), random.Random(0)
    images = torch.randint(256, (4, 3, 4, 4)).repeat_interleave(8, 2).repeat_interleave(8, 3) / 255
    network.fc.bias -= network(images).mean(0)
    labels, options = network(images).argmax(1), {"attack": Square(eps=16 / 255), "queries": 15}
    url = start_server(serve.make_server(network, None, 0, UnreliableHandler))
    endpoint = Endpoint(url, classes=serve.CLASSES, deterministic=True)

    result = evaluate(endpoint, images, labels, **options)
    assert result.rows.equals(evaluate(network, images, labels, bits=8, **options).rows)
    assert result.rows.success.any()
    assert endpoint.sent > result.calls["evaluated"] == result.calls["billed"] + 4
    assert "may send 64 requests" in capsys.readouterr().err


def test_evaluate_adversarial_examples_are_sent_exactly_and_confirmed(service):
    result = evaluate(Endpoint(service.url), IMAGES, LABELS, attack=Square(eps=0.05), queries=10)
    sent_images = [decode_image(request.body) for request in service.requests]
    assert len(result.evidence.adversarial)
    for adversarial_image in result.evidence.adversarial:
        assert sum(torch.equal(adversarial_image, image) for image in sent_images) >= 13
    assert len(sent_images) == sum(result.calls[kind] for kind in ("billed", "clean", "confirming"))


def test_evaluate_distill_sends_and_announces_pool_once(service, capsys):
    attack, options = Distill(iterations=1, epochs=1), build_pool_options(IMAGES.shape[1:])
    endpoint = Endpoint(service.url, deterministic=True)
    rows = evaluate(endpoint, IMAGES, LABELS, attack=attack, **options).rows
    assert rows.queries.eq(33).all()
    assert len(service.requests) == 32 + 2 * len(IMAGES)
    assert f"may send {len(service.requests)} requests" in capsys.readouterr().err


def run_command(service, *overrides, queries=10):
    model_overrides = "model=endpoint", f"model.url={service.url}", "model.deterministic=true"
    other_arguments = [
        argument
        for argument in build_arguments(
            "precision=null", "samples=6", "clean_samples=6", f"queries={queries}", *overrides
        )
        if argument not in DEFAULT_OVERRIDES[2:4]
    ]
    return main.run([*model_overrides, *other_arguments])


def test_command_after_outage_resumes(user_directory, service, capsys):
    assert run_command(service, "results_dir=uninterrupted") == 0
    request_count = len(service.requests)
    estimate_text = capsys.readouterr().err.partition("may send ")[2]
    assert request_count <= int(estimate_text.split()[0].replace(",", ""))

    service.respond = lambda body: (
        respond_with_scores(body)
        if len(service.requests) < 2 * request_count - 20
        else (503, "", {})
    )
    assert run_command(service) == 1
    assert "keeps failing (HTTP 503)" in capsys.readouterr().err
    service.respond, service.requests = respond_with_scores, []
    assert run_command(service, "model.max_requests=500") == 0
    assert len(service.requests) < request_count / 2
    assert read_runs()[0].rows.equals(read_runs("uninterrupted")[0].rows)

    assert run_command(service, "reuse=true") == 0
    assert len(read_runs()) == 1
    assert "as it was" in "".join(capsys.readouterr())

    service.requests = []
    assert run_command(service) == 0  # a finished command replays nothing
    assert len(service.requests) == request_count


def test_command_sweep_over_datasets_shares_max_requests(user_directory, service, capsys):
    shutil.copytree("photos", "more_photos")
    overrides = "dataset.path=photos,more_photos", "model.max_requests=20"
    assert run_command(service, *overrides) == 1
    assert "cap of 20" in capsys.readouterr().err
    assert len(service.requests) == 20


def test_command_credentials_are_sent_but_never_stored_or_printed(
    user_directory, service, monkeypatch, capsys
):
    monkeypatch.setenv("GCDBENCH_HEADERS", "X-Key: open-sesame\nX-Team: red")
    service.url = service.url.replace("//", "//me:sesame-seed@") + "?token=sesame-oil"
    assert run_command(service, queries=2) == 0
    assert service.requests[0].headers["X-Key"] == "open-sesame"
    service.respond = lambda _: (403, "open-sesame sesame-oil", {})
    assert run_command(service) == 1
    stored_contents = [path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    assert b"sesame" not in b"".join([*stored_contents, "".join(capsys.readouterr()).encode()])


def test_audit_duration_estimate_uses_rate_and_sends_no_request(service, monkeypatch):
    def estimate_and_stop(cells, resources):
        _ = resources.context
        request_count = len(service.requests)
        [estimate] = estimate_workloads(cells, resources)
        assert len(service.requests) == request_count
        assert estimate.max_seconds >= estimate.max_query_count / 100 > 6 * 1000 / 100
        raise KeyboardInterrupt

    monkeypatch.setattr("gcdbench.api.audit.estimate_workloads", estimate_and_stop)
    with pytest.raises(KeyboardInterrupt):
        audit(
            Endpoint(service.url, rate=100),
            IMAGES,
            LABELS,
            defenses={"noise": InputNoise()},
            attacks={"square": Square()},
        )
