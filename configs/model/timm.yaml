# timm model: any by model.name, with its own preprocessing
_target_: gcdbench.models.sources.Timm
name: null
paper_preprocessing: false
checkpoint: null
mean: null  # mean, std, size: by default the checkpoint's or the model's own
std: null
size: null
attack_size: null
bgr: false
tuned: {rfd_layer: null, rfd_sigma: null}
