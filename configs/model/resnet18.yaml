# ResNet-18: the paper's architecture for CIFAR-10; you train it once
_target_: gcdbench.models.sources.ResNet18
checkpoint: null
mean: null  # mean, std, size: by default the checkpoint's or the model's own
std: null
size: null
attack_size: null
bgr: false
tuned: {rfd_layer: layer4, rfd_sigma: 2.5}
