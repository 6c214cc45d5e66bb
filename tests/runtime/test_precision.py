"""An attack with tiny probes does not apply to a model that computes in 16 bits inside."""

from copy import deepcopy

import pytest
import torch
from toy_models import build_small_network, generate_labeled_images

from gcdbench import evaluate
from gcdbench.attacks import Bandit, Square
from gcdbench.engine.trial import AttackNotApplicableError

NETWORK = build_small_network().eval()
BFLOAT16_NETWORK = deepcopy(NETWORK).bfloat16()
IMAGES, LABELS = generate_labeled_images(NETWORK, 4)


class AutocastModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = NETWORK

    def forward(self, images):
        with torch.autocast("cpu", torch.bfloat16):
            return self.network(images).float()


def cast_and_classify(images):
    return BFLOAT16_NETWORK(images.bfloat16()).float()


@pytest.mark.parametrize("model", [AutocastModule(), cast_and_classify], ids=["autocast", "cast"])
def test_evaluate_hidden_bfloat16_skips_only_tiny_probes(model):
    with pytest.raises(AttackNotApplicableError, match="probes vanish in bfloat16"):
        evaluate(model, IMAGES, LABELS, attack=Bandit(), queries=4)
    assert len(evaluate(model, IMAGES, LABELS, attack=Square(), queries=4).rows) == 4


def test_evaluate_upcast_16_bit_weights_allows_tiny_probes():
    weight = torch.randn(10, IMAGES[0].numel()).bfloat16()

    def classify(images):
        return images.flatten(1) @ weight.t().float()

    rows = evaluate(classify, IMAGES, classify(IMAGES).argmax(1), attack=Bandit(), queries=4).rows
    assert rows.attacked.all()
