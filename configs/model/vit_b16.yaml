# ViT-B/16: for ImageNet, with torchvision's weights, as in the paper
_target_: gcdbench.models.sources.TorchvisionViT
checkpoint: null
mean: null  # mean, std, size: by default the checkpoint's or the model's own
std: null
size: null
attack_size: null
bgr: false
tuned: {rfd_layer: encoder.layers.encoder_layer_11, rfd_sigma: null}
