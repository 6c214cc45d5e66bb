# Bandit-l2: estimates gradients with time and data priors
_catalog_: {family: score, origin: published}
_target_: gcdbench.attacks.Bandit
norm: l2
eps: ${dataset.tuned.eps_l2}
eta: ${dataset.tuned.bandit.eta_l2}
sigma: ${dataset.tuned.bandit.sigma}
delta: 0.1
kappa: ${dataset.tuned.bandit.kappa}
prior_size: ${dataset.tuned.bandit.prior_size}
