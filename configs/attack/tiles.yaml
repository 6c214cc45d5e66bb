# Tiles: learns a distribution over sign patterns, so that noise averages out
_catalog_: {family: score, origin: ours}
_target_: gcdbench.attacks.Tiles
eps: ${dataset.tuned.eps_linf}
tile: 2
eta: 0.8
spread: 1
opening: 0
