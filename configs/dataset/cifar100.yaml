# CIFAR-100: the test set, from data_root or downloaded, for a model of yours
defaults:
  - override /model@_global_.model: custom

_target_: gcdbench.data.sources.CIFAR100
tuned:  # what the attacks' configs read
  eps_linf: 0.05
  eps_l2: 1.0
  pixels: 4
  square_p: 0.05
  bandit: {eta_linf: 0.01, eta_l2: 0.01, sigma: 0.01, kappa: 0.392, prior_size: 20}
  nes: {eta_linf: 0.01, eta_l2: 0.01, q: 30}
