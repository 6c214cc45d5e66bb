# ResNet-50: for ImageNet, with the paper's weights
_target_: gcdbench.models.sources.Timm
name: resnet50.tv_in1k
paper_preprocessing: true
checkpoint: null
mean: null  # mean, std, size: by default the checkpoint's or the model's own
std: null
size: null
attack_size: null
bgr: false
tuned: {rfd_layer: layer4, rfd_sigma: 3.0}
