# Transfer, high decay: a smaller perturbation, which an anomaly detector rejects less often
_catalog_: {family: transfer, origin: published}
_target_: gcdbench.attacks.Transfer
norm: linf
eps: ${dataset.tuned.eps_linf}
decay: 0.1
