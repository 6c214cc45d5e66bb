"""Serialized models, which include their graph: ONNX, TorchScript and torch.export."""

import json
import re
import zipfile
from collections.abc import Sequence
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor, nn
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils._pytree import tree_structure

from gcdbench.data.class_names import parse_class_names
from gcdbench.errors import InputError, summarize_error
from gcdbench.models.base import print_notice
from gcdbench.models.formats import EXPORTED_PROGRAM, ONNX, TORCHSCRIPT, detect_file_format
from gcdbench.models.preprocessing import Normalization
from gcdbench.runtime.modules import get_first_weight
from gcdbench.runtime.torchscript import SCRIPT_ERROR, find_script_loader

CHANNEL_COUNTS = (3, 1, 4)
TRANSFORMERS_OUTPUTS = "transformers.modeling_outputs"
CLASS_NAME_KEY_PATTERN = re.compile(
    r"(class|label)?_?names|classes|(class_)?labels|categories|id2label|label2id"
    r"|idx_to_class|class_to_idx",
    re.IGNORECASE,
)
ONNX_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}


class Layout(NamedTuple):
    channels: int = 3
    channels_last: bool = False


class RawModel(NamedTuple):
    """A user's model without preprocessing."""

    network: Any
    layouts: list[Layout]
    """The candidate input layouts, most likely first."""
    size: tuple[int, int] | None = None
    class_names: list[str] | None = None
    files: tuple[Path, ...] = ()
    definitions: tuple[Any, ...] = ()
    stored_normalization: Normalization | None = None


def load_serialized_model(path: Path) -> RawModel:
    file_format = detect_file_format(path)
    if file_format != ONNX:
        print_notice(
            f"{path} is {file_format}, which can carry code. Load only files that you trust."
        )
    loaders = {
        ONNX: _load_onnx,
        TORCHSCRIPT: _load_torchscript,
        EXPORTED_PROGRAM: _load_exported_program,
    }
    try:
        return loaders[file_format](path)
    except InputError:
        raise
    except Exception as error:  # each loader and each kind of corruption raises another exception
        raise InputError(
            f"{path} looks like {file_format}, but does not load: {summarize_error(error)}"
        ) from error


class OnnxModule(nn.Module):
    opaque = True

    def __init__(self, session: Any) -> None:
        super().__init__()
        (graph_input,) = session.get_inputs()
        # A session cannot be copied. deepcopy shares a function, and so the session that it holds.
        self.run_session = lambda array: session.run(None, {graph_input.name: array})
        self.output_names = [output.name for output in session.get_outputs()]
        self.dtype = ONNX_DTYPES[graph_input.type]
        self.bits = 8 if self.dtype == torch.uint8 else None

    def forward(self, images: Tensor) -> Any:
        pixels = (255 * images).round().clamp(0, 255) if self.bits else images
        try:
            arrays = self.run_session(pixels.detach().to("cpu", self.dtype).numpy())
            outputs = list(map(torch.as_tensor, arrays))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise RuntimeError(summarize_error(error)) from error
        outputs = [output.to(images.device) for output in outputs]
        if len(outputs) == 1:
            return outputs[0]
        return dict(zip(self.output_names, outputs, strict=True))


def _load_onnx(path: Path) -> RawModel:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    input_types = {graph_input.name: graph_input.type for graph_input in session.get_inputs()}
    if len(input_types) != 1 or not set(input_types.values()) <= set(ONNX_DTYPES):
        raise InputError(
            f"{path} takes {input_types}, not just images. Call it from a model.function."
        )
    raw_model = _infer_layout(OnnxModule(session), session.get_inputs()[0].shape, path)
    class_names = _read_class_names(session.get_modelmeta().custom_metadata_map)
    return raw_model._replace(class_names=class_names, files=_list_external_weights(path))


def _list_external_weights(path: Path) -> tuple[Path, ...]:
    import onnx

    if path.suffix == ".ort":
        return ()
    tensors = onnx.load(path, "protobuf", load_external_data=False).graph.initializer
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    locations = {entry.value for entry in entries if entry.key == "location"}
    return tuple(path.parent / location for location in sorted(locations))


def _read_class_names(metadata: dict[str, str]) -> list[str] | None:
    """Parse the first entry that holds class names, as JSON or as a Python repr."""
    for key in sorted(
        filter(CLASS_NAME_KEY_PATTERN.fullmatch, metadata), key=lambda key: "names" not in key
    ):
        try:
            names = json.loads(metadata[key])
        except ValueError:
            names = yaml.safe_load(metadata[key])
        if class_names := parse_class_names(names):
            return class_names
    return None


class ExportedInputWrapper(nn.Module):
    """Passes images to an exported program as it was traced: by keyword, or beside constants."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.wrapped = program.module()
        specs = program.graph_signature.input_specs
        arguments = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
        input_spec = program.call_spec.in_spec
        self.build_arguments = lambda images: input_spec.unflatten(
            [item.value if isinstance(item, ConstantArgument) else images for item in arguments]
        )

    def forward(self, images: Tensor) -> Any:
        arguments, keywords = self.build_arguments(images)
        return self.wrapped(*arguments, **keywords)


class GraphModuleWrapper(nn.Module):
    """Runs a TorchScript or exported graph, and removes the traceback from its error messages."""

    def __init__(self, wrapped: nn.Module) -> None:
        super().__init__()
        self.wrapped = wrapped

    def forward(self, images: Tensor) -> Any:
        is_frozen = get_first_weight(self.wrapped) is None  # its constants stay on the CPU
        try:
            return self.wrapped(images.cpu() if is_frozen else images)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError, SCRIPT_ERROR) as error:
            raise RuntimeError(summarize_error(error)) from error


def _load_torchscript(path: Path) -> RawModel:
    """TorchScript declares no input shape, so every layout is a candidate."""
    if (load_script := find_script_loader()) is None:
        raise InputError(
            f"{path} is {TORCHSCRIPT}, which torch {torch.__version__} cannot load. Convert it in "
            "an environment with torch 2.11 and onnx, where `images` is an example input: "
            f"torch.onnx.export(torch.jit.load({str(path)!r}, 'cpu').eval(), (images,), "
            "'model.onnx', input_names=['x'], dynamic_axes={'x': {0: 'batch'}}, dynamo=False). "
            "Then set model.checkpoint=model.onnx. For gradients, give the model's class as "
            "model.factory and its state dict as model.checkpoint instead."
        )
    layouts = [
        Layout(channel_count, channels_last)
        for channels_last, channel_count in product((False, True), CHANNEL_COUNTS)
    ]
    return RawModel(GraphModuleWrapper(load_script(path, "cpu").eval()), layouts)


def _load_exported_program(path: Path) -> RawModel:
    _register_output_types(path)
    with path.open("rb") as file:  # given a path, PyTorch would require the suffix .pt2
        program = torch.export.load(file)
    input_names = program.graph_signature.user_inputs
    inputs = {
        node.name: node.meta["val"]
        for node in program.graph.nodes
        if node.name in input_names and isinstance(node.meta["val"], Tensor)
    }
    if len(inputs) != 1:
        raise InputError(
            f"{path} takes {list(inputs)}, not just images. Call it from a model.function."
        )
    shape = list(inputs.popitem()[1].shape)
    if isinstance(shape[0], torch.SymInt):
        bounds = program.range_constraints[shape[0].node.expr]
        if bounds.lower > 2 or bounds.upper < 2**16:  # a bounded batch axis is run at one size
            shape[0] = int(max(bounds.lower, min(bounds.upper, 16)))
    is_positional = program.call_spec.in_spec == tree_structure(((0,), {}))
    network = program.module() if is_positional else ExportedInputWrapper(program)
    return _infer_layout(GraphModuleWrapper(network), shape, path)


def _register_output_types(path: Path) -> None:
    """Import transformers' output classes if the program returns one, since loading needs them."""
    with zipfile.ZipFile(path) as archive:
        graphs = (archive.read(name) for name in archive.namelist() if name.endswith(".json"))
        if any(TRANSFORMERS_OUTPUTS.encode() in graph for graph in graphs):
            import_module(TRANSFORMERS_OUTPUTS)


def _infer_layout(network: Any, shape: Sequence[Any], path: Path) -> RawModel:
    """Infer layouts and size from the declared input `shape`, whose dynamic axes are not ints."""
    if len(shape) != 4:
        raise InputError(f"{path} takes {shape}, not [N,C,H,W]. Call it from a model.function.")
    network.fixed_batch, *axis_lengths = (
        length if isinstance(length, int) and length > 0 else None for length in shape
    )
    channels_last = axis_lengths[0] not in CHANNEL_COUNTS and axis_lengths[2] in CHANNEL_COUNTS
    channel_count, height, width = (
        (axis_lengths[2], *axis_lengths[:2]) if channels_last else axis_lengths
    )
    channel_counts = (channel_count,) if channel_count else CHANNEL_COUNTS
    layouts = [Layout(count, channels_last) for count in channel_counts]
    return RawModel(network, layouts, (height, width) if height and width else None)
