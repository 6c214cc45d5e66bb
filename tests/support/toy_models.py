"""Small models, and helpers that run a method without the engine."""

from functools import cache

import torch
from torch import nn

from gcdbench.attacks import Answer
from gcdbench.attacks.context import AttackContext
from gcdbench.cli.compose import compose_job
from gcdbench.contract import build_small_network, generate_labeled_images, get_required_options
from gcdbench.randomness import StreamId, Streams
from gcdbench.storage.catalog import CONFIG_DIRECTORY, read_config_comments

__all__ = ["build_small_network", "generate_labeled_images", "get_required_options"]

CPU = torch.device("cpu")

ATTACKS = [name for name in read_config_comments(CONFIG_DIRECTORY, "attack") if name != "none"]
DEFENSES = list(read_config_comments(CONFIG_DIRECTORY, "defense"))


@cache
def load_attack_config(name, *overrides):
    return compose_job("dataset=cifar10", f"attack={name}", *overrides).attack


@cache
def load_defense_config(name):
    """Build the defense. If necessary, fit it on images that no test attacks."""
    defense, network = compose_job(f"defense={name}").defense, build_small_network().double()
    held_out_data = (tensor[100:] for tensor in generate_labeled_images(network, 300))
    return defense.fit(network, *held_out_data) if defense.needs_fit else defense


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def create_streams(stream_count, seed=0):
    return Streams.from_seed(seed, StreamId.DEFENSE, range(stream_count), CPU)


class RecordingModel(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.inputs = network, []

    def forward(self, images):
        self.inputs.append(images.detach().clone())
        return self.network(images)

    @property
    def count(self):
        return sum(map(len, self.inputs))


class ConstantModel(nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor(logits))

    def forward(self, images):
        return self.logits + 0 * images.sum((1, 2, 3))[:, None]


def trace_attack(attack, clean_images, loss_function, step_count):
    """Return the queries [steps,N,C,H,W] and the final state under `loss(points, step)`."""
    s = attack.create_state(
        clean_images,
        torch.zeros(len(clean_images)).long(),
        create_streams(len(clean_images)),
        AttackContext(2),
    )
    queries = []
    for step in range(step_count):
        queries.append(attack.ask(s).clone())
        L = torch.as_tensor(loss_function(queries[-1], step)).double().expand(len(clean_images))
        scores = torch.stack([torch.zeros_like(L), L], 1).softmax(1)
        attack.tell(s, Answer(scores, torch.zeros(len(clean_images), dtype=torch.long)))
        s.t += 1
    return torch.stack(queries), s


class UnfoolableModel(nn.Module):
    """Always predicts class 0, so no attack ends early."""

    def __init__(self):
        super().__init__()
        self.network = build_small_network()
        self.register_buffer("logit_offset", 50 * torch.eye(10)[0])

    def forward(self, images):
        return self.network(images) + self.logit_offset
