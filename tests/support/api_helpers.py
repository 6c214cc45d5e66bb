"""A short run through `evaluate`, and a model with a custom output format."""

from torch import nn

from gcdbench import evaluate
from gcdbench.attacks import Square

WEAK_ATTACK = Square(eps=0.02)


def compute_rows(model, *data, **options):
    return evaluate(model, *data, attack=WEAK_ATTACK, queries=20, **options).rows


class OutputWrapper(nn.Module):
    def __init__(self, network, wrap_output):
        super().__init__()
        self.network, self.wrap_output = network, wrap_output

    def forward(self, images):
        return self.wrap_output(self.network(images))
