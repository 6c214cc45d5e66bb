"""The HTTP APIs of model servers: KServe v2, which Triton shares, and TensorFlow Serving."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gcdbench.models.endpoint.tensor_input import Layout, TensorSpec

TENSORFLOW_DATATYPES = {
    "HALF": "FP16",
    "BFLOAT16": "FP32",
    "FLOAT": "FP32",
    "DOUBLE": "FP64",
    "STRING": "BYTES",
}


class TensorApi(ABC):
    """An API whose requests hold a batch of images as a JSON tensor."""

    example_path: ClassVar[str]
    inference_suffix: ClassVar[str]
    metadata_suffix: ClassVar[str]
    channels_last: ClassVar[bool]
    """The default where the metadata does not determine the layout."""

    def resolve_urls(self, url: str) -> tuple[str, str]:
        """Return the URLs for inference and for metadata, given the first or the model's own."""
        path, query = re.split(r"(?=[?#])|$", url, maxsplit=1)
        path = path.rstrip("/").removesuffix(self.inference_suffix)
        return path + self.inference_suffix + query, path + self.metadata_suffix + query

    @abstractmethod
    def parse_inputs(self, metadata: Any) -> list[TensorSpec]:
        """Return the inputs that the model's `metadata` declares."""

    @abstractmethod
    def build_request(self, tensor: NDArray[Any], spec: TensorSpec, layout: Layout) -> Any:
        """Return the JSON value of a request for `tensor`."""


class KServeV2(TensorApi):
    example_path = "/v2/models/NAME/infer"
    inference_suffix, metadata_suffix, channels_last = "/infer", "", False

    def parse_inputs(self, metadata: Any) -> list[TensorSpec]:
        return [
            TensorSpec(tensor["name"], tensor["datatype"], tuple(map(int, tensor["shape"])) or None)
            for tensor in metadata["inputs"]
        ]

    def build_request(self, tensor: NDArray[Any], spec: TensorSpec, layout: Layout) -> Any:
        header = {"name": spec.name or "input", "shape": tensor.shape, "datatype": spec.datatype}
        return {"inputs": [header | {"data": tensor.ravel().tolist()}]}


class TensorFlowServing(TensorApi):
    example_path = "/v1/models/NAME:predict"
    inference_suffix, metadata_suffix, channels_last = ":predict", "/metadata", True

    def parse_inputs(self, metadata: Any) -> list[TensorSpec]:
        signature = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]
        specs = []
        for name, tensor in signature["inputs"].items():
            datatype, shape = tensor["dtype"].removeprefix("DT_"), tensor["tensor_shape"]
            sizes = tuple(int(axis["size"]) for axis in shape.get("dim", ()))
            datatype = TENSORFLOW_DATATYPES.get(datatype, datatype)
            specs.append(TensorSpec(name, datatype, None if shape.get("unknown_rank") else sizes))
        return specs

    def build_request(self, tensor: NDArray[Any], spec: TensorSpec, layout: Layout) -> Any:
        if spec.datatype == "BYTES":
            tensor = np.array([{"b64": text} for text in tensor.flat]).reshape(tensor.shape)
        return {"instances" if layout.has_batch_axis else "inputs": tensor.tolist()}


TENSOR_APIS = {"kserve_v2": KServeV2(), "tf_serving": TensorFlowServing()}
