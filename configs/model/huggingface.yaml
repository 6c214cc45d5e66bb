# Hugging Face model: model.name on the hub or as a directory, with its own preprocessing
_target_: gcdbench.models.huggingface.HuggingFace
name: null
checkpoint: null
mean: null  # mean, std, size: by default the checkpoint's or the model's own
std: null
size: null
attack_size: null
bgr: false
tuned: {rfd_layer: null, rfd_sigma: null}
