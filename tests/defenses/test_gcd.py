"""GCD's target direction, solvers and served scores."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from torch import nn
from toy_models import ConstantModel, build_small_network, create_generator, generate_labeled_images

from gcdbench import defend, evaluate
from gcdbench.defenses import GCD
from gcdbench.defenses.gcd import compute_margin_gradient
from gcdbench.defenses.gcd_solvers import solve_exact
from gcdbench.errors import InputError
from gcdbench.runtime.classifier import Classifier


def compute_autograd_margin_gradient(z):
    """Return the gradient of p_i − p_j (Eq. 1), and p_j."""
    z = z.detach().requires_grad_()
    top_probabilities = z.softmax(1).topk(2).values
    (gradient,) = torch.autograd.grad(-top_probabilities.diff().sum(), z)
    return gradient, top_probabilities[:, 1:].detach()


def compute_objective(s, b):
    return (s[..., 1] - s[..., 0]) * (s * b).sum(-1) + s[..., 0] * b[0] - s[..., 1] * b[1]


def generate_problems(problem_count, class_count, confidence):
    z = confidence * torch.randn(
        problem_count, class_count, generator=create_generator(), dtype=torch.float64
    )
    b = torch.randn(problem_count, class_count, generator=create_generator(1), dtype=torch.float64)
    return z.softmax(1).sort(1, descending=True).values, b


def test_margin_gradient_matches_autograd():
    z = 2 * torch.randn(20, 7, generator=create_generator(), dtype=torch.float64)
    g, p_j = compute_autograd_margin_gradient(z)
    torch.testing.assert_close(compute_margin_gradient(z) * p_j, g)


def test_margin_gradient_is_finite_at_probability_one():
    g = compute_margin_gradient(torch.tensor([[900.0, 0.0, -1.0]]))[0]
    assert g.tolist() == pytest.approx([2 + np.exp(-1), -2, -np.exp(-1)])


class DynamicConvolution(nn.Module):
    def forward(self, x):
        weights = x.mean((2, 3))[..., None, None, None]
        return torch.cat(
            [
                nn.functional.conv2d(x[[index]], kernel, None, 1, 0, 1, 6)
                for index, kernel in enumerate(weights)
            ]
        )


def build_mixed_layer_network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 6, 3, 2, 2, 2, groups=3), nn.BatchNorm2d(6, momentum=1), nn.SiLU()]
    layers += [nn.Hardsigmoid(inplace=True)]
    layers += [DynamicConvolution(), nn.Conv2d(6, 4, 3, padding="same"), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(64, 10))
    network(torch.rand(4, 3, 8, 8))  # sets the batch norm's statistics
    return network.eval()


@pytest.mark.parametrize("build_network", [build_small_network, build_mixed_layer_network])
def test_target_matches_explicit_jacobian(build_network, data):
    net, images = build_network().double(), data[0].double()
    z, b = GCD().compute_target(Classifier(net, images), images)
    g, p_j = compute_autograd_margin_gradient(z)
    for index, image in enumerate(images):
        J = torch.autograd.functional.jacobian(net, image[None]).view(10, -1)
        torch.testing.assert_close(b[index] * p_j[index], -J @ J.T @ g[index])


def test_head_target_equals_full_target_for_linear_model():
    network = nn.Sequential(nn.Flatten(), nn.Linear(192, 6)).double()
    images = generate_labeled_images(network, 5)[0]
    model = Classifier(network, images)
    torch.testing.assert_close(
        GCD(jacobian="head").compute_target(model, images), GCD().compute_target(model, images)
    )


def test_head_without_linear_layer_raises():
    with pytest.raises(InputError, match=r"nn\.Linear"):
        defend(ConstantModel([2.0, 0.0]), GCD(jacobian="head"))(torch.rand(1, 3, 4, 4))


def maximize_with_slsqp(p, b, xi, start_count=12):
    """Use split variables, s = p + up − down, so that all constraints are smooth."""
    class_count, rng, best_objective = len(p), np.random.default_rng(0), -np.inf
    upper_bounds = np.concatenate([1 - p, p])
    for _ in range(start_count):
        v = minimize(
            lambda v: -compute_objective(p + v[:class_count] - v[class_count:], b),
            np.minimum(xi * rng.dirichlet(np.full(2 * class_count, 0.3)), upper_bounds),
            method="SLSQP",
            bounds=[(0, upper_bound) for upper_bound in upper_bounds],
            constraints={"type": "ineq", "fun": lambda v: xi - v.sum()},
        ).x.clip(0, upper_bounds)
        v *= xi / max(xi, v.sum())
        best_objective = max(
            best_objective, compute_objective(p + v[:class_count] - v[class_count:], b)
        )
    return best_objective


@pytest.mark.parametrize("xi", [0.1, 0.5, 1.7])
@pytest.mark.parametrize("confidence", [1, 30])
@pytest.mark.parametrize("class_count", [2, 5, 10])
def test_exact_solver_is_feasible_and_never_worse_than_slsqp(class_count, confidence, xi):
    p, b = generate_problems(6, class_count, confidence)
    s = solve_exact(p, b, xi)
    assert s.min() >= -1e-12 and s.max() <= 1 + 1e-12
    assert (s - p).abs().sum(1).max() <= xi + 1e-12
    for s_n, p_n, b_n in zip(s.numpy(), p.numpy(), b.numpy(), strict=True):
        assert compute_objective(s_n, b_n) >= maximize_with_slsqp(p_n, b_n, xi) - 1e-9


@pytest.mark.parametrize("confidence", [0.3, 2, 30])
def test_exact_solver_is_never_worse_than_grid_search(confidence):
    axis = torch.linspace(0, 1, 61, dtype=torch.float64)
    p, b = generate_problems(70, 3, confidence)
    for s_n, p_n, b_n in zip(solve_exact(p, b, 0.5), p, b, strict=True):
        x, y, z = (axis - p_n[:, None]).abs()
        feasible_points = axis[(x[:, None, None] + y[:, None] + z <= 0.5).nonzero()]
        assert compute_objective(s_n, b_n) >= compute_objective(feasible_points, b_n).max() - 1e-12


@given(
    class_count=st.sampled_from([2, 3, 10, 21, 50]),
    confidence=st.sampled_from([0, 1e-9, 1, 30, 2000]),
    scale=st.sampled_from([0, 1e-200, 1, 1e30]),
    xi=st.floats(0, 2.5),
    bounded=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_scores_are_distribution_with_model_label(
    class_count, confidence, scale, xi, bounded, seed
):
    z, b = torch.randn(2, 16, class_count, generator=create_generator(seed), dtype=torch.float64)
    z = z * confidence
    s = GCD(xi=xi, bounded=bounded).compute_scores(z, b * scale)
    assert s.min() >= 0 and (s.sum(1) - 1).abs().max() < 1e-9
    assert torch.equal(s.argmax(1), z.argmax(1))
    assert not bounded or (s - z.softmax(1)).abs().sum(1).max() <= xi + 1e-9


def test_unbounded_scores_can_exceed_budget():
    p, b = generate_problems(200, 10, 2)
    assert (GCD().compute_scores(p.log(), b) - p).abs().sum(1).max() > 0.55


def test_classes_outside_free_set_keep_ratios():
    p, b = generate_problems(20, 60, 0.1)
    ratios = GCD(xi=2).compute_scores(p.log(), b) / p
    for row, order in zip(ratios, b.argsort(1), strict=True):
        fixed_classes = [class_index for class_index in order[10:-10] if class_index > 1]
        assert row[fixed_classes].std() < 1e-9


def test_zero_target_serves_model_scores():
    served_scores = defend(ConstantModel([2.0, 1.0, 0.0]), GCD())(torch.rand(2, 3, 4, 4))
    torch.testing.assert_close(served_scores[0], torch.tensor([2.0, 1.0, 0.0]).softmax(0))


def test_trust_constr_approximates_exact_solver_at_low_confidence():
    p, b = generate_problems(4, 5, 0.5)
    exact_scores, scipy_scores = (
        GCD(solver=name).compute_scores(p.log(), b) for name in ("exact", "trust_constr")
    )
    scipy_error, exact_change = ((s - exact_scores).abs().sum(1) for s in (scipy_scores, p))
    assert scipy_error.median() < 0.5 * exact_change.median()


@pytest.mark.parametrize("class_count", [2, 3, 21_000])
def test_gcd_supports_any_class_count(class_count):
    network = build_small_network(class_count)
    images, labels = generate_labeled_images(network, 4)
    served_scores = defend(network, GCD())(images)
    assert torch.equal(served_scores.argmax(1), labels)
    assert (served_scores - network(images).softmax(1)).abs().sum(1).max() > 0.05


def test_target_matches_explicit_jacobian_with_attention():
    from torchvision.models import VisionTransformer

    vit = VisionTransformer(8, 4, 2, 2, 16, 32, num_classes=5).double().eval()
    nn.init.normal_(vit.heads.head.weight, generator=create_generator())
    images = generate_labeled_images(vit, 2)[0].double()
    with torch.inference_mode():
        z, b = GCD().compute_target(Classifier(vit, images), images)
    J = torch.autograd.functional.jacobian(vit, images[:1]).view(5, -1)
    torch.testing.assert_close(b[0], -J @ J.T @ compute_margin_gradient(z)[0])


def test_layer_without_second_derivative_is_named_in_error(data):
    class HardSigmoid(nn.Module):
        def forward(self, x):
            return torch.ops.aten.hardsigmoid(x)

    with pytest.raises(InputError, match=r"hardsigmoid.*gcd_fast"):
        defend(nn.Sequential(HardSigmoid(), build_small_network()), GCD())(data[0])


def test_gcd_handles_subnormal_probabilities(data):
    model = nn.Sequential(ConstantModel([95.0, 0.0, -1.0]), nn.Softmax(1))
    result = evaluate(model, data[0], [0] * 12, defense=GCD(), outputs="probabilities", queries=2)
    assert result.asr == 0


def test_trust_constr_in_parallel_equals_serial(monkeypatch):
    z, b = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected = GCD(solver="trust_constr").compute_scores(z, b)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert GCD(solver="trust_constr").compute_scores(z, b).equal(expected)
