"""Inputs and losses with a known optimum, for testing attacks without the engine."""

import torch
from toy_models import create_generator, create_streams

from gcdbench.attacks import Answer
from gcdbench.attacks.context import AttackContext

EPS = 0.1
GRAY_IMAGES = torch.full((6, 1, 8, 8), 0.5)
WEIGHTS = (
    torch.randn(4, 4, generator=create_generator()).repeat_interleave(2, 0).repeat_interleave(2, 1)
)
SMALL_BATCH = torch.full((3, 3, 8, 8), 0.5)
LABELS = torch.zeros(3, dtype=torch.long)


def make_gray_images(batch_size=4, shape=(3, 16, 16)):
    return torch.full((batch_size, *shape), 0.5)


def compute_decreasing_loss(points, step):
    return -step / 100


def compute_increasing_loss(points, step):
    return step / 100


def make_linear_loss(weights):
    return lambda points, step: ((points - 0.5) * weights).sum((1, 2, 3))


def count_changed_pixels(first_images, second_images):
    return (first_images != second_images).any(-3).sum((-2, -1))


def compute_true_loss(points):
    """Return the linear loss: 0 at the clean image, and 1 at the optimum within EPS."""
    return ((points - 0.5) * WEIGHTS).sum((1, 2, 3)).double() / (EPS * WEIGHTS.abs().sum())


def build_logits(L, tail_offset=0):
    """Return [N,6] logits: class 1 exceeds class 0 by `L`, and four classes are near −30."""
    tail_logits = torch.tensor([-30.0, -31, -32, -33]) + (0 * L + tail_offset)[:, None]
    return torch.cat([torch.stack([0 * L, L], 1), tail_logits], 1)


def collect_queries(attack, oracle, step_count, clean_images=GRAY_IMAGES, **context_fields):
    """Return the [steps,N,C,H,W] queries, where `oracle(points, step)` returns the logits."""
    labels, points = torch.zeros(len(clean_images), dtype=torch.long), []
    with torch.inference_mode():
        s = attack.create_state(
            clean_images,
            labels,
            create_streams(len(clean_images)),
            AttackContext(6, **context_fields),
        )
        for step in range(step_count):
            points.append(attack.ask(s).clone())
            scores = oracle(points[-1], step).softmax(1)
            attack.tell(s, Answer(scores, labels, context_fields.get("targeted", False)))
            s.t += 1
    return torch.stack(points)


def measure_best_loss(attack, oracle, step_count):
    """Return the mean over images of the highest true loss queried within the ε-ball."""
    points = collect_queries(attack, oracle, step_count)
    losses = [
        compute_true_loss(batch).where(attack.threat.contains(GRAY_IMAGES, batch), 0)
        for batch in points
    ]
    return torch.stack(losses).amax(0).mean()


def make_label_oracle(threshold, noise_scale=0):
    rng = create_generator()

    def serve_logits(points, step):
        L = (
            compute_true_loss(points)
            - threshold
            + noise_scale * torch.randn(len(points), generator=rng)
        )
        return build_logits(L.sign())

    return serve_logits


def run_surrogate(points):
    return build_logits(compute_true_loss(points) - 9).float()


def start_attack(attack):
    return attack.create_state(SMALL_BATCH, LABELS, create_streams(3), AttackContext(2))


def build_answer(L, **answer_fields):
    L = torch.tensor(L, dtype=torch.float64)
    return Answer(torch.stack([torch.zeros_like(L), L], 1).softmax(1), LABELS, **answer_fields)
