"""An attacker's simulation of a stateful defense."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

MAX_EVASION_STEPS, EVASION_STEP_SIZE = 12, 1.5 / 255
SIMULATED_REPEAT_COUNT = 32  # a protected point must stay accepted after this many similar queries
SOFTMIN_EXPONENT = 16  # a larger value gives the nearest fingerprints more weight


class GateSimulator:
    """Predicts which queries of one image the gates would reject, without using queries.

    Args:
        gates: The gates of the defense. Those whose fingerprint needs the model are ignored.
        clean: [1,C,H,W] the clean image.
    """

    def __init__(self, gates: Sequence[Any], clean: Tensor) -> None:
        self.gates = [gate for gate in gates if _can_fingerprint(gate, clean)]
        self.histories = [fingerprints[:0] for fingerprints in self.compute_fingerprints(clean)]
        with torch.inference_mode(False), torch.enable_grad():
            x = clean.clone().requires_grad_()
            self.differentiable_mask = [
                _can_fingerprint(gate, x) and gate.fingerprint(None, x).requires_grad
                for gate in self.gates
            ]

    def compute_fingerprints(self, points: Tensor) -> list[Tensor]:
        return [gate.fingerprint(None, points).cpu() for gate in self.gates]

    def record_query(self, point: Tensor) -> None:
        """Append the [1,C,H,W] `point` to each simulated history."""
        for index, fingerprints in enumerate(self.compute_fingerprints(point)):
            history = torch.cat([self.histories[index], fingerprints])
            self.histories[index] = history[-self.gates[index].capacity :]

    def would_accept(self, points: Tensor, protected_points: Tensor) -> bool:
        """Predict whether the gates accept a sequence of queries.

        Args:
            points: [M,C,H,W] the queries, in order.
            protected_points: [P,C,H,W] points that the attack will query later.

        Returns:
            Whether all `points` are accepted, and do not cause a protected point to be rejected.
        """
        gate_fingerprints = self.compute_fingerprints(torch.cat([points, protected_points]))
        for gate, history, all_fingerprints in zip(
            self.gates, self.histories, gate_fingerprints, strict=True
        ):
            fingerprints = all_fingerprints[: len(points)]
            repeated_fingerprints = torch.cat([fingerprints] * SIMULATED_REPEAT_COUNT)
            protected_fingerprints = all_fingerprints[len(points) :]
            if any(
                gate.refuses(fingerprint, repeated_fingerprints)
                for fingerprint in protected_fingerprints
            ):
                return False
            extended_history = torch.cat([history, fingerprints])
            if any(
                gate.refuses(extended_history[index], extended_history[:index])
                for index in range(len(history), len(extended_history))
            ):
                return False
        return True

    def would_accept_pair(self, pair: Tensor) -> bool:
        """Predict whether `pair[1]` is accepted when the history holds only `pair[0]`."""
        gate_fingerprints = zip(self.gates, self.compute_fingerprints(pair), strict=True)
        return not any(
            gate.refuses(fingerprints[1], fingerprints[:1])
            for gate, fingerprints in gate_fingerprints
        )

    def perturb_to_evade_gates(
        self, points: Tensor, protected_points: Tensor, project_points: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Add one shared perturbation to `points`, by gradient descent, until the gates accept.

        Args:
            points: [M,C,H,W] the queries, in order.
            protected_points: [P,C,H,W] points that the attack will query later.
            project_points: Maps the points back to the feasible set after each step.

        Returns:
            [M,C,H,W] points, which may still be rejected after `MAX_EVASION_STEPS` steps.
        """
        for _ in range(MAX_EVASION_STEPS if any(self.differentiable_mask) else 0):
            if self.would_accept(points, protected_points):
                break
            gradient = self._compute_similarity_gradient(points, protected_points).sum(0)
            points = project_points(points - EVASION_STEP_SIZE * normalize_rms(gradient))
        return points

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _compute_similarity_gradient(self, points: Tensor, protected_points: Tensor) -> Tensor:
        """Differentiate the similarity to the history, among the points, and to protected ones."""
        x, point_count, similarity_terms = points.clone().requires_grad_(), len(points), []
        for gate, history, is_differentiable in zip(
            self.gates, self.histories, self.differentiable_mask, strict=True
        ):
            if is_differentiable:
                all_points = torch.cat([x, protected_points.clone()])
                all_fingerprints = gate.fingerprint(None, all_points).cpu()
                fingerprints = all_fingerprints[:point_count]
                protected_fingerprints = all_fingerprints[point_count:]
                pairs = (
                    (fingerprints, history.clone()),
                    (fingerprints[:1], fingerprints[1:]),
                    (fingerprints, protected_fingerprints),
                )
                similarity_terms += [_compute_similarity(*pair) for pair in pairs]
        return torch.autograd.grad(torch.stack(similarity_terms).sum(), x)[0].nan_to_num()


def normalize_rms(tensor: Tensor) -> Tensor:
    """Scale `tensor` to a root mean square of 1. A zero tensor stays zero."""
    return tensor / tensor.square().mean().sqrt().clamp_min(1e-20)


def _compute_similarity(fingerprints: Tensor, references: Tensor) -> Tensor:
    distances = torch.cdist(fingerprints, references).flatten()
    if not len(distances):
        return 0 * fingerprints.sum()
    return (-SOFTMIN_EXPONENT * distances.add(1e-6).log()).logsumexp(0)


def _can_fingerprint(gate: Any, images: Tensor) -> bool:
    try:
        gate.fingerprint(None, images)
    except (AttributeError, TypeError, RuntimeError):  # needs the model, or has no gradient
        return False
    return True
