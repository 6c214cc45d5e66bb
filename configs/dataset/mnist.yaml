# MNIST: 1,000 digits that need no download (the default)
_target_: gcdbench.data.sources.MNIST
tuned:  # what the attacks' configs read
  eps_linf: 0.2
  eps_l2: 2.5
  pixels: 8
  square_p: 0.3
  bandit: {eta_linf: 0.03, eta_l2: 0.1, sigma: 0.1, kappa: 0.392, prior_size: 14}
  nes: {eta_linf: 0.04, eta_l2: 0.4, q: 30}
