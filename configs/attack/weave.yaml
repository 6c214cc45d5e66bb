# Weave: random search over patches of fine textures
_catalog_: {family: score, origin: ours}
_target_: gcdbench.attacks.Weave
eps: ${dataset.tuned.eps_linf}
