"""Makes the scripted service a KServe v2 or TensorFlow Serving server of the toy network."""

import json
from base64 import b64decode

import torch
from support.http_service import NETWORK, decode_image

V2_PATH, TENSORFLOW_PATH = "/v2/models/toy", "/v1/models/toy"


def decode_base64_images(texts):
    return torch.stack([decode_image(b64decode(text)) for text in texts])


def serve_kserve_v2(
    service,
    shape=(-1, 3, 8, 8),
    datatype="FP32",
    to_images=lambda tensor: tensor,
    *,
    name_outputs=lambda logits: {"output__0": logits},
    max_batch_size=8,
    has_metadata=True,
):
    """Serve a model with the input `x`, which is validated as Triton does. Returns the URL."""
    declared_input = {"name": "x", "datatype": datatype, "shape": list(shape)}
    service.metadata = {V2_PATH: {"inputs": [declared_input]}} if has_metadata else {}

    def respond(body):
        [tensor] = json.loads(body)["inputs"]
        has_shape = len(shape) == len(tensor["shape"]) and all(
            size == expected or (expected == -1 and size <= max_batch_size)
            for size, expected in zip(tensor["shape"], shape, strict=True)
        )
        if not has_shape or (tensor["name"], tensor["datatype"]) != ("x", datatype):
            return 400, {"error": f"unexpected input; expected {declared_input}"}, {}
        if datatype == "BYTES":
            images = decode_base64_images(tensor["data"])
        else:
            images = to_images(torch.tensor(tensor["data"]).view(tensor["shape"]))
        outputs = [
            {
                "name": name,
                "datatype": "FP32" if values.is_floating_point() else "INT64",
                "shape": list(values.shape),
                "data": values.flatten().tolist(),
            }
            for name, values in name_outputs(NETWORK(images.double())).items()
        ]
        return 200, {"model_name": "toy", "model_version": "1", "outputs": outputs}, {}

    service.respond = respond
    return service.url.replace("/predict", f"{V2_PATH}/infer")


def serve_tf_serving(service, shape, dtype, to_images, to_row=lambda logits: logits.tolist()):
    """Serve a model with TensorFlow Serving's REST messages. Returns the URL."""
    tensor_shape = {"dim": [{"size": str(size), "name": ""} for size in shape]}
    signature = {"inputs": {"input_1": {"dtype": dtype, "tensor_shape": tensor_shape}}}
    metadata = {"signature_def": {"signature_def": {"serving_default": signature}}}
    service.metadata = {f"{TENSORFLOW_PATH}/metadata": {"metadata": metadata}}

    def respond(body):
        [(key, value)] = json.loads(body).items()
        rows = [to_row(logits) for logits in NETWORK(to_images(value).double())]
        return 200, {"predictions": rows} if key == "instances" else {"outputs": rows[0]}, {}

    service.respond = respond
    return service.url.replace("/predict", f"{TENSORFLOW_PATH}:predict")
