# Bandit-linf: estimates gradients with time and data priors
_catalog_: {family: score, origin: published}
_target_: gcdbench.attacks.Bandit
norm: linf
eps: ${dataset.tuned.eps_linf}
eta: ${dataset.tuned.bandit.eta_linf}
sigma: ${dataset.tuned.bandit.sigma}
delta: 0.1
kappa: ${dataset.tuned.bandit.kappa}
prior_size: ${dataset.tuned.bandit.prior_size}
