# Your model: model.checkpoint alone (ONNX, TorchScript, torch.export), model.factory or model.function
_target_: gcdbench.models.custom.Custom
checkpoint: null      # a serialized model, or weights for the factory's
factory: null         # module.Class or module.function that returns the model
args: {}              # its keywords: +model.args.width=64
function: null        # module.function from images to scores
mean: null            # of pixels in [0,1]; by default the checkpoint's, or else 0
std: null             # by default the checkpoint's, or else 1
size: null            # a side or [height,width]; files are scaled and center-cropped to it
attack_size: null     # attack at this size, and resize to model.size inside the model
bgr: false            # true if it takes blue, green, red; mean and std are then in that order
channels: null        # by default, as many as the model takes
channels_last: null   # true if it takes [N,H,W,C]
outputs: null         # probabilities, if not logits; add :1 or :NAME to pick one of several
deterministic: false  # true if a plain function has no noise
tuned: {rfd_layer: null, rfd_sigma: null}
