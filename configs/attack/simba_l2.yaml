# SimBA: tries one coordinate at a time, in l2
_catalog_: {family: score, origin: published}
_target_: gcdbench.attacks.SimBA
norm: l2
eps: ${dataset.tuned.eps_l2}
eta: 0.2
