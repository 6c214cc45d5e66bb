"""The InverseMargin attack, on synthetic losses."""

import pytest
import torch
from support.synthetic_losses import EPS, build_logits, compute_true_loss, measure_best_loss

from gcdbench.attacks import InverseMargin, Weave
from gcdbench.attacks.adaptive.inverse_margin import (
    CALIBRATION_POINT_COUNT,
    compute_distance,
    estimate_distance,
)
from gcdbench.defenses import DLD


def serve_dashed_loss(margins):
    log_scores = DLD().reshape(build_logits(-margins.double()), None).log()
    return log_scores[:, 1] - log_scores[:, 0]


def test_estimate_distance_dashed_map_recovers_the_margin():
    table = serve_dashed_loss(0.01 + 15 * compute_distance(torch.arange(CALIBRATION_POINT_COUNT)))
    margins = torch.cat([torch.linspace(0.02, 5, 100), torch.linspace(19, 40, 100)]).double()
    estimates = 0.01 + 15 * estimate_distance(table.expand(200, -1), serve_dashed_loss(margins))
    assert estimates[:100].tolist() == pytest.approx(margins[:100].tolist(), abs=5e-3)
    assert estimates[100:].min() > 15


def test_inverse_margin_dashed_loss_outperforms_wrapped_search():
    def serve_dashed_logits(points, step):
        return build_logits(serve_dashed_loss(5 * (0.9 - compute_true_loss(points))))

    search = Weave(eps=EPS)
    attack = InverseMargin(attack=search, scouting=100)
    assert measure_best_loss(search, serve_dashed_logits, 400) < 0.45
    assert measure_best_loss(attack, serve_dashed_logits, 400) > 0.6
