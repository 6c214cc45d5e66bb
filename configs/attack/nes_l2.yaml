# NES-l2: estimates gradients by natural evolution strategies
_catalog_: {family: score, origin: published}
_target_: gcdbench.attacks.NES
norm: l2
eps: ${dataset.tuned.eps_l2}
eta: ${dataset.tuned.nes.eta_l2}
sigma: 0.01
q: ${dataset.tuned.nes.q}
