# Transfer: one query, optimized on surrogate models
_catalog_: {family: transfer, origin: published}
_target_: gcdbench.attacks.Transfer
norm: linf
eps: ${dataset.tuned.eps_linf}
