# NES-linf: estimates gradients by natural evolution strategies
_catalog_: {family: score, origin: published}
_target_: gcdbench.attacks.NES
norm: linf
eps: ${dataset.tuned.eps_linf}
eta: ${dataset.tuned.nes.eta_linf}
sigma: 0.01
q: ${dataset.tuned.nes.q}
