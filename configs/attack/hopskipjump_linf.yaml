# HopSkipJump-linf: decision-based; estimates the boundary's normal
_catalog_: {family: decision, origin: published}
_target_: gcdbench.attacks.HopSkipJump
norm: linf
eps: ${dataset.tuned.eps_linf}
