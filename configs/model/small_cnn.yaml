# Small CNN: for MNIST, trained in seconds at first use
_target_: gcdbench.models.sources.SmallCNN
checkpoint: null
mean: null  # mean, std, size: by default the checkpoint's or the model's own
std: null
size: null
attack_size: null
bgr: false
tuned: {rfd_layer: features, rfd_sigma: 0.35}  # costs a point of accuracy
