"""Camouflage: an attack on stateful defenses that also detect anomalous textures."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from math import pi
from operator import itemgetter
from typing import Annotated, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gcdbench.attacks.base import Requirement
from gcdbench.attacks.evasion.gate_simulator import GateSimulator
from gcdbench.attacks.generator import OneImageAttack, Queries
from gcdbench.attacks.state import State
from gcdbench.data.filters import apply_high_pass, compute_local_contrast
from gcdbench.settings import Count


class Grating(NamedTuple):
    vertical_frequency: float
    horizontal_frequency: float
    """Both frequencies are in cycles per pixel."""
    radius: float
    """The standard deviation of the centered Gaussian envelope, as a fraction of the image side."""
    is_contrast_masked: bool
    """Whether the local contrast limits the amplitude, which leaves flat regions unchanged."""


FULL_IMAGE_GRATINGS = tuple(
    Grating(vertical_frequency, horizontal_frequency, 1, False)
    for vertical_frequency, horizontal_frequency in product((0.5, 0, 0.25), (0.5, 0.375))
)
TUNED_SMOOTHING = 0.7
# The best subset of about 100 gratings against Lookalike on ResNet-20, sorted best first.
TUNED_GRATINGS = (
    Grating(0, 16 / 32, 0.18, True),
    Grating(14 / 32, 6 / 32, 0.18, True),
    Grating(4 / 32, 10 / 32, 1, True),
    Grating(0, 10 / 32, 1, True),
    Grating(0, 14 / 32, 0.22, False),
    Grating(8 / 32, 12 / 32, 0.22, False),
    Grating(0, 16 / 32, 0.15, False),
    Grating(8 / 32, 12 / 32, 0.15, False),
    Grating(0, 12 / 32, 1, True),
    Grating(-8 / 32, 12 / 32, 0.22, False),
    Grating(14 / 32, 6 / 32, 0.15, False),
    Grating(16 / 32, 16 / 32, 0.1, False),
)


class Camouflage(OneImageAttack):
    """Replaces the image's high frequencies with a grating.

    The attack scores several gratings on augmented copies of the image, then submits the best
    without augmentation. A rejected copy indicates that its grating is detectable.

    A defense may accept only one guess per image. So unless `scouts` is 0, each of the 12 tuned
    gratings is first submitted as an attack of its own, with an empty query history.

    Args:
        scouts: The number of gratings scored per submission. More find a better grating, but add
            similar images to the defense's query history.
        patience: The largest history capacity that the attack flushes with noise queries between
            submissions.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack.
    """

    norm: Literal["linf"] = "linf"
    scouts: Annotated[int, Field(ge=0)] = 8
    patience: Count = 990

    version: ClassVar[int] = 2
    needs: ClassVar[Requirement] = "refusals"
    probes_outside: ClassVar[bool] = True

    @property
    def independent_query_count(self) -> int:
        return len(TUNED_GRATINGS) if self.scouts else 0

    def search(self, s: State) -> Queries[None]:
        independent_gratings = TUNED_GRATINGS[: self.independent_query_count]
        for candidate in self._apply_gratings(s, independent_gratings, TUNED_SMOOTHING):
            yield candidate
        candidates = self._generate_candidates(s)
        capacity = max(gate.capacity for gate in s.briefing.gates)
        while True:
            scored_candidates = []
            for candidate in islice(candidates, self.scouts):
                scored_candidates.append((float((yield _augment_point(s, candidate)).L), candidate))
            if scored_candidates:
                yield max(scored_candidates, key=itemgetter(0))[1]
            else:
                yield next(candidates)
            if capacity > self.patience:
                break
            for _ in range(capacity):
                yield F.interpolate(s.rng.uniform(s.clean.shape[1], 8, 8), s.clean.shape[2:])
        while True:
            yield next(candidates)

    def _generate_candidates(self, s: State) -> Iterator[Tensor]:
        """Yield [1,C,H,W] candidates without end.

        If every gate can be simulated, the full-image gratings that they accept come first.
        """
        simulator = GateSimulator(s.briefing.gates, s.clean)
        if len(simulator.gates) == len(s.briefing.gates):
            for candidate in self._apply_gratings(s, FULL_IMAGE_GRATINGS, smoothing=0):
                if simulator.would_accept(candidate, s.clean[:0]):
                    yield candidate
        gratings = chain(TUNED_GRATINGS, _sample_gratings(s))
        yield from self._apply_gratings(s, gratings, TUNED_SMOOTHING)

    def _apply_gratings(
        self, s: State, gratings: Iterable[Grating], smoothing: float
    ) -> Iterator[Tensor]:
        height, width = s.clean.shape[2:]
        smoothed_image = s.clean - smoothing * apply_high_pass(s.clean)
        local_amplitude = compute_local_contrast(s.clean).clamp_max(self.eps)
        rows, columns = (torch.arange(size, device=s.clean.device) for size in (height, width))
        rows = rows[:, None]
        squared_distance = ((rows + 0.5) / height - 0.5) ** 2 + ((columns + 0.5) / width - 0.5) ** 2
        for vertical_frequency, horizontal_frequency, radius, is_contrast_masked in gratings:
            cycles = vertical_frequency * rows + horizontal_frequency * columns
            carrier = 1.5 * torch.cos(2 * pi * cycles + 0.6)
            envelope = 1.5 * torch.exp(squared_distance / (-2 * radius**2))
            max_amplitude = local_amplitude if is_contrast_masked else self.eps
            amplitude = envelope.clamp_max_(1) * max_amplitude
            yield self.threat.project(s.clean, smoothed_image + amplitude * carrier.clamp_(-1, 1))


def _sample_gratings(s: State) -> Iterator[Grating]:
    while True:
        u = s.rng.uniform(4)[0].tolist()
        yield Grating(u[0] - 0.5, 0.25 + u[1] / 4, 0.1 + 0.2 * u[2], u[3] < 0.5)


def _augment_point(s: State, point: Tensor) -> Tensor:
    """Apply a random flip, shift, color change and noise patch to the [1,C,H,W] `point`.

    The shift is an integer, so that interpolation does not blur the grating.
    """
    channel_count, height, width = point.shape[1:]
    flip_sample, shift_y, shift_x, bottom_sample, right_sample = s.rng.uniform(5)[0].tolist()
    max_shift_y, max_shift_x = height // 5, width // 5
    padding = max_shift_x, max_shift_x, max_shift_y, max_shift_y
    padded_point = F.pad(point.flip(3) if flip_sample < 0.5 else point, padding, "reflect")
    augmented_point = padded_point.narrow(2, round(2 * max_shift_y * shift_y), height)
    augmented_point = augmented_point.narrow(3, round(2 * max_shift_x * shift_x), width)
    chroma = augmented_point - augmented_point.mean(1, keepdim=True)
    color_shift = torch.einsum(
        "dc,nchw->ndhw", 0.3 * s.rng.normal(channel_count, channel_count)[0], chroma
    )
    lighting = 0.06 * (s.rng.normal(1, 3, 3) + 0.6 * s.rng.normal(channel_count, 3, 3))
    augmented_point = (
        augmented_point + color_shift + F.interpolate(lighting, (height, width), mode="bicubic")
    )
    patch_height, patch_width = max(1, height // 4), max(1, width // 4)
    top = height - patch_height if bottom_sample < 0.5 else 0
    left = width - patch_width if right_sample < 0.5 else 0
    noise_patch = F.interpolate(s.rng.uniform(channel_count, 4, 4), (patch_height, patch_width))
    augmented_point[..., top : top + patch_height, left : left + patch_width] = noise_patch
    return augmented_point.clamp_(0, 1)
