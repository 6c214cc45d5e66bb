"""Solvers for GCD's Eq. 16: maximize F(s) = g(s)·b over 0 ≤ s ≤ 1 with ‖s − p‖₁ ≤ ξ.

p, b and the solution s are [N,M] over the free classes, with i in column 0 and j in column 1.
"""

import warnings

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gcdbench.defenses.score_ops import make_sign_pair
from gcdbench.runtime.readback import read_to_cpu

Vector = NDArray[np.float64]
ROWS_PER_BLOCK = 64  # so that a block's candidates fit in the CPU cache


def solve_exact(p: Tensor, b: Tensor, xi: float) -> Tensor:
    """Find the global optimum.

    With u = s_i, w = s_j and R = Σ b_k s_k over the other classes,

        F = (w − u)(b_i u + b_j w + R) + b_i u − b_j w.

    F is linear in R, so R is at its minimum or maximum for the budget that u and w leave: a
    piecewise linear fractional knapsack. Within a piece and a quadrant around (p_i, p_j), F has
    no strict interior maximum, and along each edge of that cell it is a parabola.
    """
    if p.is_cpu and len(p) > ROWS_PER_BLOCK:
        blocks = zip(p.split(ROWS_PER_BLOCK), b.split(ROWS_PER_BLOCK), strict=True)
        return torch.cat([solve_exact(*block, xi) for block in blocks])
    b = b / b.abs().amax(1, keepdim=True).clamp_min(1e-300)
    # A slack class with b = 0 absorbs the unused budget.
    p_rest, b_rest = (torch.nn.functional.pad(tensor[:, 2:], (0, 1)) for tensor in (p, b))
    order = b_rest.abs().argsort(dim=1, descending=True, stable=True)
    p_rest, b_rest = p_rest.gather(1, order)[:, None], b_rest.gather(1, order)[:, None]

    # [N, raise or lower R, piece]: piece k moves class k, after `piece_start` of the budget.
    direction = make_sign_pair(p)[:, None] * b_rest.sign()
    capacity = torch.where(direction > 0, 1 - p_rest, torch.where(direction < 0, p_rest, xi))
    piece_end = capacity.cumsum(2).clamp_max(xi)
    piece_start = torch.nn.functional.pad(piece_end[..., :-1], (1, 0))
    piece_length, slope = piece_end - piece_start, direction * b_rest
    R_change = piece_length * slope
    R = (p_rest * b_rest).sum(2, keepdim=True) + R_change.cumsum(2) - R_change

    u, w = _optimize_top_two(p, b, xi - piece_end, xi - piece_start, R, slope)
    remaining_budget = xi - (u - p[:, :1]).abs() - (w - p[:, 1:2]).abs()
    piece_budget = (remaining_budget[..., None] - piece_start).clamp_min(0).minimum(piece_length)
    deltas = direction * piece_budget
    deltas = torch.where(w > u, deltas[:, 0], deltas[:, 1])
    return torch.cat([u, w, p[:, 2:] + deltas.scatter(1, order, deltas)[:, :-1]], 1)


def _optimize_top_two(
    p: Tensor, b: Tensor, low: Tensor, high: Tensor, R: Tensor, slope: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the best (u, w), [N,1] each, on the edges of all cells.

    In a piece, u and w spend between `low` and `high`; R is its value where they spend `high`.
    """
    low, high, R, slope = (tensor.reshape(len(p), 1, 1, -1) for tensor in (low, high, R, slope))
    p_i, p_j, b_i, b_j = (tensor[:, k].view(len(p), 1, 1, 1) for tensor in (p, b) for k in (0, 1))
    sign_u, sign_w = torch.cartesian_prod(*[make_sign_pair(p)] * 2).T[..., None, None]
    max_du, max_dw = torch.where(sign_u > 0, 1 - p_i, p_i), torch.where(sign_w > 0, 1 - p_j, p_j)

    # [end, N, quadrant, edge, piece]: how far u and w are from p at both ends of the five edges.
    budgets = torch.stack([low, high])
    u_only, w_only = budgets.minimum(max_du), budgets.minimum(max_dw)
    u_rest, w_rest = (budgets - w_only).minimum(max_du), (budgets - u_only).minimum(max_dw)
    zero = torch.zeros_like(u_only)
    u_full, w_full = u_only[1].expand_as(zero), w_only[1].expand_as(zero)
    u_diagonal = torch.stack([u_only[1], u_rest[1]])
    w_diagonal = torch.stack([w_rest[1], w_only[1]])
    du = torch.cat([u_only, u_full, zero, u_rest, u_diagonal], 3)
    dw = torch.cat([zero, w_rest, w_only, w_full, w_diagonal], 3)

    # F = X·Y + Z, each factor linear along an edge.
    u, w = p_i.addcmul(sign_u, du), p_j.addcmul(sign_w, dw)
    R = R.addcmul(slope, (high - du - dw).minimum(high - low))
    X, Y, Z = w - u, R.addcmul(b_i, u).addcmul_(b_j, w), (b_i * u).addcmul_(b_j, w, value=-1)
    dX, dY, dZ = X[1] - X[0], Y[1] - Y[0], Z[1] - Z[0]
    linear_term, curvature = dZ.addcmul(X[0], dY).addcmul_(dX, Y[0]), dX * dY
    # A convex parabola peaks at an end; a tiny positive divisor sends the vertex formula there.
    t = (linear_term + curvature.clamp_min(0)) / (-2 * curvature).clamp_min_(1e-300)
    t = t.clamp_(0, 1)
    F = Z[0].addcmul(X[0], Y[0]).addcmul_(t, linear_term.addcmul(t, curvature))
    best_index = F.flatten(1).argmax(1, keepdim=True)
    best_indices = best_index.expand(2, -1, -1)
    t = t.flatten(1).gather(1, best_index)
    u, w = (tensor.flatten(2).gather(2, best_indices) for tensor in (u, w))
    return u[0].lerp(u[1], t), w[0].lerp(w[1], t)


def solve_trust_constr(p: Tensor, b: Tensor, free_mask: Tensor, xi: float) -> Tensor:
    """Solve as the paper does: with SciPy, on the unscaled b. Rows are solved in parallel.

    `free_mask` masks padding.
    """
    from joblib import Parallel, delayed
    from scipy.optimize import Bounds, minimize  # slow to import, and rarely needed

    # Nested, so that the workers need not import torch.
    def solve_row(p: Vector, b: Vector) -> Vector:
        with warnings.catch_warnings(action="ignore"):  # a flat objective warns repeatedly
            return minimize(
                lambda s: -((s[1] - s[0]) * (s @ b) + s[0] * b[0] - s[1] * b[1]),
                p,
                method="trust-constr",
                bounds=Bounds(0, 1),
                constraints={"type": "ineq", "fun": lambda s: xi - np.abs(s - p).sum()},
                options={"maxiter": 1000, "xtol": 1e-4, "gtol": 1e-4, "barrier_tol": 1e-4},
            ).x

    s, weights, column_masks = (read_to_cpu(tensor).numpy().copy() for tensor in (p, b, free_mask))
    pool = Parallel(torch.get_num_threads() if len(s) > 1 else 1, "loky")
    rows = zip(s, weights, column_masks, strict=True)
    s[column_masks] = np.concatenate(
        pool(delayed(solve_row)(row[mask], row_weights[mask]) for row, row_weights, mask in rows)
    )
    return torch.from_numpy(s).to(p.device)
