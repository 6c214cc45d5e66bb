# ResNet-20: for CIFAR-10, with public weights
_target_: gcdbench.models.sources.ResNet20
checkpoint: null
mean: null  # mean, std, size: by default the checkpoint's or the model's own
std: null
size: null
attack_size: null
bgr: false
tuned: {rfd_layer: layer3, rfd_sigma: 3}  # costs a point of accuracy
