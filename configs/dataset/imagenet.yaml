# ImageNet: from data_root/imagenet/val, in synset directories or flat with dataset.labels
defaults:
  - override /model@_global_.model: resnet50

_target_: gcdbench.data.sources.ImageNet
path: null          # by default data_root/imagenet/val; the other settings are as for dataset=folder
labels: null
classes: null
label_offset: null
split: null
rows: null
tuned:  # what the attacks' configs read
  eps_linf: 0.05
  eps_l2: 5.0
  pixels: 4
  square_p: 0.05
  bandit: {eta_linf: 0.01, eta_l2: 0.01, sigma: 0.1, kappa: 0.01, prior_size: 50}
  nes: {eta_linf: 0.005, eta_l2: 0.005, q: 60}
  unig: {delta: 0.1, rate: 1.0}
