"""The recorded ONNX graph matches the module at every batch size, or the export is refused."""

from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models, transforms
from torchvision.transforms import v2
from toy_models import create_generator

from gcdbench.defenses.gcd import compute_margin_gram
from gcdbench.runtime.backends.onnx_runtime.export import export_graph
from gcdbench.runtime.classifier import Classifier

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
MATRIX = torch.randn(9, 9, generator=create_generator())


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def build_batch_norm(**options):
    layer = nn.BatchNorm2d(4, **options)
    for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
        tensor.data.uniform_(0.5, 2)
    return layer


def build_shared_convolution():
    """The convolution's output has a second reader, so its batch norm must not be folded."""
    branch = build_batch_norm().eval()
    return nn.Sequential(nn.Conv2d(4, 4, 3), FunctionModule(lambda x: branch(x) + x))


def reuse_modified_constant(x):
    offset = torch.ones(9)
    y = x + offset
    return y * offset.mul_(3)


def accumulate_into_constant(x):
    accumulator = torch.ones_like(x)
    accumulator += x
    return accumulator.mul_(x)


def modify_aliased_tensor(x):
    y = x.clone()
    alias = y.detach()
    y.relu_()
    return alias + x


def apply_attention(x):
    query, key, value = torch.stack([x, 2 * x, -x], 2).permute(2, 0, 1, 3, 4).unbind()
    return F.scaled_dot_product_attention(query, key, value, MATRIX[:7, :7])


LAYER_FACTORIES = {
    "conv": lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2),
    "conv_same": lambda: nn.Conv2d(4, 6, 3, padding="same", padding_mode="reflect"),
    "conv_transpose": lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1),
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 3, padding=1)),
    "conv_batch_norm": lambda: nn.Sequential(nn.Conv2d(4, 4, 3), build_batch_norm(eps=0.1)),
    "shared_conv": build_shared_convolution,
    "batch_norm": lambda: build_batch_norm(affine=False),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "instance_norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "layer_norm": lambda: nn.LayerNorm([7, 9]),
    "linear": lambda: nn.Sequential(nn.Linear(9, 5), nn.Flatten(), nn.Linear(140, 3, bias=False)),
    "max_pool": lambda: nn.MaxPool2d((2, 3), 2, (0, 1), ceil_mode=True),
    "avg_pool": lambda: nn.AvgPool2d(3, 2, 1),
    "avg_pool_ceil": lambda: nn.AvgPool2d(2, ceil_mode=True),
    "avg_pool_unpadded_count": lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "adaptive_pool": lambda: nn.AdaptiveAvgPool2d((4, 2)),
    "resize": lambda: transforms.Resize((5, 12)),
    "bicubic": lambda: nn.Upsample(scale_factor=1.5, mode="bicubic", align_corners=True),
    "downscale": lambda: FunctionModule(
        lambda x: F.interpolate(x, scale_factor=0.6, mode="bicubic", antialias=True)
    ),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "prelu": lambda: nn.PReLU(4),
    "gelu_tanh": lambda: nn.GELU("tanh"),
    **{layer.__name__: layer for layer in (nn.ELU, nn.GELU, nn.Hardsigmoid, nn.Hardswish, nn.Mish)},
    **{layer.__name__: layer for layer in (nn.Hardtanh, nn.LeakyReLU, nn.ReLU6, nn.SELU, nn.SiLU)},
}
SUPPORTED_FUNCTIONS = {
    "arithmetic": lambda x: torch.add(1 - x, x**2, alpha=3).addcmul(x, x) / (x.abs() + 1).rsqrt(),
    "clamp": lambda x: x.clamp(max=1) + x.clamp_min(0) + x.clamp_max(-1) + x.maximum(MATRIX[0]),
    "masks": lambda x: x.where(x > 0.5, -x).masked_fill(x <= -1, 7) * (x < 2),
    "quantization": lambda x: (x * 4).round().long() / 4,
    "float64": lambda x: x.double().softmax(1).log().float() + x.log_softmax(-1),
    "reductions": lambda x: x.mean((-1, -2)) + x.sum((2, 3)) + x.amax((2, 3)) + x.min(2)[0][..., 0],
    "normalize": lambda x: F.normalize(x, dim=1),
    "indices": lambda x: x.gather(1, x.topk(2, 1)[1]) + x.argmax(1, keepdim=True),
    "lookup": lambda x: MATRIX[x.argmin(1)],
    "scatter": lambda x: x.scatter(1, x.max(1, keepdim=True)[1], -1.0),
    "pool_indices": lambda x: F.max_pool2d(x, 2, return_indices=True)[1],
    "slices": lambda x: x[:, 1:, ::2, ::3] + x[:, -3:, 3:, 2:-1:2] + x[:, [2, 0, 1], :4, -3:],
    "flip": lambda x: x.flip(1, -1),
    "split": lambda x: torch.cat([*x.chunk(2, 1)[::-1], *x.split([1, 3], 1)], -3),
    "cat_constant": lambda x: torch.cat([MATRIX[:7].expand(len(x), 1, -1, -1), x], 1),
    "channel_pad": lambda x: F.pad(x, (0, 0, 0, 0, 2, -1)),
    "pad": lambda x: F.pad(x, (1, 2, -1, 0, 1, 0), value=0.5),
    "shuffle": lambda x: x.view(len(x), 2, 2, 7, 9).transpose(1, 2).reshape(x.shape),
    "expand": lambda x: x[:, :1].expand(-1, 3, -1, -1) + x[:, 0, None].repeat(1, 3, 1, 1),
    "matmul": lambda x: MATRIX[:7, :7] @ x @ x.mT,
    "channels_last": lambda x: F.adaptive_avg_pool2d(x.to(memory_format=torch.channels_last), 1),
    "attention": apply_attention,
    "inference_mode": torch.inference_mode()(lambda x: F.linear(x.flatten(1, 2), MATRIX)),
    "constant_branch": lambda x: x if MATRIX.sum().item() > 1e9 else -x,
    "modified_constant": reuse_modified_constant,
    "accumulation": accumulate_into_constant,
    "aliased_tensor": modify_aliased_tensor,
    "copy": lambda x: torch.empty_like(x).copy_(x[:, :1]),
}


@pytest.mark.parametrize("name", [*LAYER_FACTORIES, *SUPPORTED_FUNCTIONS])
def test_export_graph_supported_operator_matches_eager_on_larger_batch(name):
    torch.manual_seed(0)
    module = (
        LAYER_FACTORIES[name]()
        if name in LAYER_FACTORIES
        else FunctionModule(SUPPORTED_FUNCTIONS[name])
    ).eval()
    x = 3 * torch.randn(70, 4, 7, 9, generator=create_generator())
    graph = export_graph(module, (torch.rand(1, 4, 7, 9),))
    (y,) = graph.create_session(1).run(None, {"input0": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), module(x), rtol=1e-4, atol=1e-4)


def suppress_read_error(x):
    with suppress(Exception):
        return x * float(x.max())
    return x


def modify_through_view(x):
    y = x.clone()
    y[:, 0].relu_()
    return y


UNSUPPORTED_FUNCTIONS = {
    "bool": (lambda x: x / 255 if x.amax((1, 2, 3)) > 2 else x, "reads values"),
    "global_max": (lambda x: x / 255 if x.max() > 2 else x, "max"),
    "equal": (lambda x: -x if torch.equal(x, x.relu()) else x, "reads values"),
    "tolist": (lambda x: -x if x[0, 0, 0].tolist()[0] > 2 else x, "reads values"),
    "numpy": (lambda x: -x if x.detach().numpy().max() > 2 else x, "reads values"),
    "array": (lambda x: -x if np.asarray(x.data).max() > 2 else x, "reads values"),
    "dlpack": (lambda x: -x if np.from_dlpack(x).max() > 2 else x, "reads values"),
    "constructor": (lambda x: -x if torch.tensor([x[0, 0, 0, 0]]) > 2 else x, "reads values"),
    "boolean_index": (lambda x: -x if len(x[x > 2]) else x, "index"),
    "nonzero": (lambda x: -x if len((x > 2).nonzero()) else x, "nonzero"),
    "caught_error": (suppress_read_error, "max"),
    "view": (modify_through_view, "modified through a view"),
    "random": (lambda x: x + 1e-9 * torch.randn(9), "random"),
    "random_like": (lambda x: x + 1e-9 * torch.randn_like(x), "randn_like"),
    "rounding_mode": (lambda x: x.div(2, rounding_mode="floor"), "div"),
    "unknown": (lambda x: x.cumsum(1), "cumsum"),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FUNCTIONS)
def test_export_graph_unsupported_pass_raises_with_reason(name):
    function, reason = UNSUPPORTED_FUNCTIONS[name]
    with pytest.raises(NotImplementedError, match=reason):
        export_graph(FunctionModule(function), (torch.rand(1, 4, 7, 9),))


def test_export_graph_batch_norm_after_convolution_is_folded():
    graph = export_graph(LAYER_FACTORIES["conv_batch_norm"]().eval(), (torch.rand(1, 4, 7, 9),))
    assert [node.op_type for node in graph.nodes] == ["Conv", "Identity"]
    assert graph.shapes[graph.nodes[0].outputs[0]] == (4, 5, 7)


def compare_backends(network, run_pass, image_size=32):
    """Return whether `run_pass` was exported, after asserting that it matches eager PyTorch."""
    images = torch.rand(3, 3, image_size, image_size, generator=create_generator())
    eager_model, fast_model = (
        Classifier(network.eval(), images, fast=is_fast) for is_fast in (False, True)
    )
    fast_model.hint_workload(10**12)
    actual, expected = run_pass(fast_model, images), run_pass(eager_model, images)
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()
    (compiled_pass,) = fast_model._backend.compiled.values()
    return compiled_pass is not None


def build_network(preprocessing):
    torch.manual_seed(0)
    pooling = FunctionModule(lambda x: x.mean((2, 3)))
    return nn.Sequential(preprocessing, nn.Conv2d(3, 8, 3), nn.ReLU(), pooling, nn.Linear(8, 10))


NORMALIZATIONS = {
    "v1": transforms.Normalize(MEAN, STD),
    "v1_in_place": nn.Sequential(
        FunctionModule(torch.clone), transforms.Normalize(MEAN, STD, inplace=True)
    ),
    "v2": v2.Normalize(MEAN, STD),
    "forward": FunctionModule(lambda x: transforms.functional.normalize(x.float(), MEAN, STD)),
    "constant": FunctionModule(lambda x: x - torch.tensor(MEAN).to(x)[:, None, None]),
}


@pytest.mark.parametrize("name", NORMALIZATIONS)
def test_onnx_backend_normalized_model_exports_logits_and_jacobian(name):
    network = build_network(NORMALIZATIONS[name])
    assert compare_backends(network, Classifier.__call__)
    assert compare_backends(
        network, lambda model, x: model.differentiate(compute_margin_gram, x)[1]
    )


def test_linearize_modified_clone_leaves_original_unchanged():
    network = build_network(FunctionModule(lambda x: x.clone().sub_(0.5).relu_() + x))
    assert compare_backends(
        network, lambda model, x: model.differentiate(compute_margin_gram, x)[1]
    )


def test_onnx_backend_batch_not_outermost_runs_eagerly():
    def mix_channels(x):
        return (torch.eye(3).flip(0) @ x.transpose(0, 1).flatten(1)).view(3, len(x), 32, 32)

    network = build_network(FunctionModule(lambda x: mix_channels(x).transpose(0, 1)))
    assert not compare_backends(network, Classifier.__call__)


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x0_5"])
def test_onnx_backend_torchvision_model_is_exported(name):
    torch.manual_seed(0)
    network = nn.Sequential(transforms.Normalize(MEAN, STD), models.get_model(name, num_classes=10))
    for layer in network.modules():
        layer.momentum = None  # so that one batch sets the running statistics
    network(torch.rand(8, 3, 64, 64))
    assert compare_backends(network, Classifier.__call__, image_size=64)
