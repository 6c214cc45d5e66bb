"""An attacker's offline copy of a deterministic defense, with a stub in place of the model."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcdbench.runtime.outputs import compute_safe_log

PROBE_COUNT, PROBE_LOGIT_DEVIATION = 16, 3.0
MIN_RECOVERED_FRACTION, RECOVERY_TOLERANCE, COMPARED_CLASS_COUNT = 0.8, 0.01, 3
MAX_SOLVED_CLASSES = 20  # the Jacobian costs one simulation per class
MAX_NEWTON_STEPS, DIFFERENCE_STEP, DAMPING = 6, 1e-3, 1e-10
MAX_MARGIN_OFFSET, MARGIN_GRID_SIZE = 8.0, 321


class SolverSettings(NamedTuple):
    """The work that recovers the logits. The defaults return the log scores unchanged."""

    searches_margin: bool = False
    step_count: int = 0


class StubModel:
    """Returns fixed logits and records its inputs. It has no layers and no gradients."""

    def __init__(self, logits: Tensor) -> None:
        self.logits, self.classes, self.device = logits, logits.shape[1], logits.device
        self.inputs: list[Tensor] = []

    def __call__(self, images: Tensor) -> Tensor:
        self.inputs.append(images.detach().clone())
        return self.logits.clone()


class DefenseSimulator:
    """Runs a defense's code on chosen images and logits. It has no access to the model.

    The properties test the defense on fixed random inputs, and read from the device.

    Args:
        serve: Maps a model and [N,C,H,W] images to the [N,K] scores that the defense serves.
        uses_only_logits: Whether `serve` only passes the images on to the model.
        shape: The (C, H, W) of an image.
        class_count: K.
        device: The device of the images and logits.
    """

    def __init__(
        self,
        serve: Callable[[Any, Tensor], Tensor],
        uses_only_logits: bool,
        shape: tuple[int, ...],
        class_count: int,
        device: torch.device,
    ) -> None:
        self._serve, self._uses_only_logits = serve, uses_only_logits
        generator = torch.Generator().manual_seed(0)
        logits = torch.randn(PROBE_COUNT, class_count, generator=generator, dtype=torch.float64)
        self._probe_logits = _center(PROBE_LOGIT_DEVIATION * logits).to(device)
        self._probe_images = torch.rand(PROBE_COUNT, *shape, generator=generator).to(device)

    @cached_property
    def is_supported(self) -> bool:
        """Whether the defense needs only one call of the model, on one image for each query."""
        model = StubModel(self._probe_logits)
        try:
            self._serve(model, self._probe_images)
        except Exception:  # a user's defense may fail in any way without layers or gradients
            return False
        return [images.shape for images in model.inputs] == [self._probe_images.shape]

    @cached_property
    def transforms_input(self) -> bool:
        """Whether the model receives other images than the queries."""
        return not torch.equal(self.transform_images(self._probe_images), self._probe_images)

    @cached_property
    def solver_settings(self) -> SolverSettings | None:
        """The cheapest settings that recover the highest logits, or None if none do."""
        images, expected_logits = self._probe_images, self._probe_logits
        log_scores = self._compute_log_scores(images, expected_logits[:, None])[:, 0]
        top_classes = expected_logits.argsort(1, descending=True)[:, :COMPARED_CLASS_COUNT]
        for searches_margin in (False, True) if self._uses_only_logits else (False,):
            estimates = self._iterate_estimates(images, log_scores, searches_margin)
            for step_count, logits in enumerate(islice(estimates, MAX_NEWTON_STEPS + 1)):
                errors = _center((logits - expected_logits).gather(1, top_classes)).abs().amax(1)
                if (errors < RECOVERY_TOLERANCE).double().mean() >= MIN_RECOVERED_FRACTION:
                    return SolverSettings(searches_margin, step_count)
        return None

    def transform_images(self, images: Tensor) -> Tensor:
        """Return the [N,C,H,W] images that the model receives for the queries `images`."""
        model = StubModel(self._probe_logits[:1].expand(len(images), -1))
        self._serve(model, images)
        return model.inputs[0].to(images)

    def recover_logits(self, images: Tensor, scores: Tensor, settings: SolverSettings) -> Tensor:
        """Solve for the logits that explain served scores. Their mean is taken to be 0.

        Args:
            images: [N,C,H,W] the queries.
            scores: [N,K] the served probabilities, without NaN.
            settings: The value of `solver_settings`.

        Returns:
            [N,K] logits. Only those of the `MAX_SOLVED_CLASSES` highest scores are solved for.
        """
        log_scores = compute_safe_log(scores)
        estimates = self._iterate_estimates(images, log_scores, settings.searches_margin)
        return next(islice(estimates, settings.step_count, None))

    def _iterate_estimates(
        self, images: Tensor, log_scores: Tensor, searches_margin: bool
    ) -> Iterator[Tensor]:
        """Yield the initial logits, and then the best ones after each Gauss-Newton step."""
        classes = log_scores.topk(min(MAX_SOLVED_CLASSES, log_scores.shape[1])).indices
        unit_vectors = log_scores.new_zeros(*classes.shape, log_scores.shape[1])
        directions = _center(unit_vectors.scatter_(2, classes[:, :, None], 1))
        directions[:, 1:].neg_()  # no difference changes the top class, where most maps have a kink

        def compute_residuals(candidates: Tensor) -> Tensor:
            differences = self._compute_log_scores(images, candidates) - log_scores[:, None]
            return _center(differences.take_along_dim(classes[:, None], 2)).nan_to_num(1e3)

        logits = _center(log_scores)
        if searches_margin:  # Newton's method cannot cross a discontinuity
            offsets = torch.linspace(-1, 1, MARGIN_GRID_SIZE, device=logits.device)[:, None]
            candidates = logits[:, None] + MAX_MARGIN_OFFSET * offsets * directions[:, :1]
            best_indices = compute_residuals(candidates).norm(dim=2).argmin(1)
            logits = candidates.take_along_dim(best_indices[:, None, None], 1)[:, 0]
        yield logits
        residuals = compute_residuals(logits[:, None])
        best_logits, min_error = logits, residuals.norm(dim=2)
        damping = DAMPING * torch.eye(classes.shape[1], device=logits.device)
        while True:
            shifted_residuals = compute_residuals(logits[:, None] + DIFFERENCE_STEP * directions)
            slopes = (shifted_residuals - residuals) / DIFFERENCE_STEP
            step = torch.linalg.solve_ex(slopes @ slopes.mT + damping, slopes @ residuals.mT)[0]
            logits = logits - (step.mT @ directions)[:, 0].nan_to_num(0, 0, 0)
            residuals = compute_residuals(logits[:, None])
            error = residuals.norm(dim=2)
            best_logits = logits.where(error < min_error, best_logits)
            min_error = min_error.minimum(error)
            yield best_logits

    def _compute_log_scores(self, images: Tensor, logits: Tensor) -> Tensor:
        """Return the [N,M,K] served log scores for M candidate `logits` of each image."""
        if self._uses_only_logits:
            rows = logits.flatten(0, 1)
            scores = self._serve(StubModel(rows), images.new_empty(len(rows), 0)).reshape_as(logits)
        else:  # one call per candidate, so that the memory does not grow with M
            columns = [self._serve(StubModel(rows), images) for rows in logits.unbind(1)]
            scores = torch.stack(columns, 1)
        return compute_safe_log(scores)


def _center(values: Tensor) -> Tensor:
    return values - values.mean(-1, keepdim=True)
