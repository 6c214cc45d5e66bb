# GFCS: steps along the gradients of surrogate models
_catalog_: {family: transfer, origin: published}
_target_: gcdbench.attacks.GFCS
norm: linf
eps: ${dataset.tuned.eps_linf}
eta: 0.005
