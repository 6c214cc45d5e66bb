# Stairs: decision-based Tiles, at a radius that tracks the boundary
_catalog_: {family: decision, origin: ours}
_target_: gcdbench.attacks.Stairs
eps: ${dataset.tuned.eps_linf}
tile: 2
eta: 0.7
