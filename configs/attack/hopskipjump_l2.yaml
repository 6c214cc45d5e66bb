# HopSkipJump-l2: decision-based; estimates the boundary's normal
_catalog_: {family: decision, origin: published}
_target_: gcdbench.attacks.HopSkipJump
norm: l2
eps: ${dataset.tuned.eps_l2}
