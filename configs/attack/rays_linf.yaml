# RayS: decision-based; searches sign directions for the nearest boundary
_catalog_: {family: decision, origin: published}
_target_: gcdbench.attacks.RayS
norm: linf
eps: ${dataset.tuned.eps_linf}
