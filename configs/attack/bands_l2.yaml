# Bands-l2: an evolution strategy that learns the model's sensitive frequency bands
_catalog_: {family: score, origin: ours}
_target_: gcdbench.attacks.Bands
norm: l2
eps: ${dataset.tuned.eps_l2}
sigma: 0.5
eta: 0.05
