# Robust ResNet-20: for CIFAR-10, adversarially trained at 8/255; you train it once
_target_: gcdbench.models.robust.RobustResNet20
checkpoint: null
mean: null  # mean, std, size: by default the checkpoint's or the model's own
std: null
size: null
attack_size: null
bgr: false
tuned: {rfd_layer: layer3, rfd_sigma: null}
