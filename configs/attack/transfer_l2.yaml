# Transfer-l2: one query, optimized on surrogate models
_catalog_: {family: transfer, origin: published}
_target_: gcdbench.attacks.Transfer
norm: l2
eps: ${dataset.tuned.eps_l2}
