"""Wraps a model so that it returns its logits as a tuple, the form that backends compile."""

from torch import Tensor, nn

from gcdbench.runtime.modules import Network
from gcdbench.runtime.outputs import OutputSpec


class LogitsModule(nn.Module):
    def __init__(self, network: Network, output_spec: OutputSpec) -> None:
        super().__init__()
        self.network, self.output_spec = network, output_spec

    def forward(self, images: Tensor) -> tuple[Tensor]:
        scores = self.output_spec.extract_scores(self.network(images))
        return (self.output_spec.convert_to_logits(scores),)
