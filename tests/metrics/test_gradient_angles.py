"""The angle between the true gradient and the one that served scores imply."""

import numpy as np
import pytest
import torch

from gcdbench.attacks import Square
from gcdbench.data.images import ArrayImages
from gcdbench.defenses import GCD, LabelOnly, NoDefense
from gcdbench.engine.trial import Trial
from gcdbench.metrics import gradient_angles
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.context import EvaluationContext


def run_trace(net, data, defense):
    context = EvaluationContext(net, ArrayImages(*data))
    trial = Trial(defense=defense, attack=Square(loss="prob_margin"), queries=8)
    return gradient_angles.trace_angles(trial, context, np.arange(3))


def test_angle_matches_explicit_jacobian(net, data):
    image = data[0][:1].double()
    model, J = Classifier(net, image), torch.autograd.functional.jacobian(net, image)[0].flatten(1)
    served_scores = GCD().serve(model, image, None)

    def compute_input_gradient(s):
        i, j = s.topk(2).indices
        identity = torch.eye(10).double()
        return J.T @ ((s[j] - s[i]) * s + s[i] * identity[i] - s[j] * identity[j])

    cosine = torch.cosine_similarity(
        compute_input_gradient(served_scores[0]),
        compute_input_gradient(model(image)[0].softmax(0)),
        0,
    )
    angle = float(gradient_angles.compute_angles(model, image, served_scores)[1])
    assert angle == pytest.approx(float(cosine.acos().rad2deg()))
    assert angle > 1


def test_undefended_trace_has_zero_angles_and_same_decisions(net, data):
    trace = run_trace(net, data, NoDefense())
    assert np.max(trace["angle"]) == 0
    assert trace["accepted"] == trace["would_accept"]
    assert 0 < np.mean(trace["accepted"]) < 1


def test_label_only_trace_has_nan_angles(net, data):
    assert np.isnan(run_trace(net, data, LabelOnly())["angle"]).all()
