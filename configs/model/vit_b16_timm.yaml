# ViT-B/16 (timm): for ImageNet, with weights that are not the paper's
_target_: gcdbench.models.sources.Timm
name: vit_base_patch16_224.augreg2_in21k_ft_in1k
paper_preprocessing: false
checkpoint: null
mean: null  # mean, std, size: by default the checkpoint's or the model's own
std: null
size: null
attack_size: null
bgr: false
tuned: {rfd_layer: blocks.11, rfd_sigma: 1.2}  # costs a point of accuracy
