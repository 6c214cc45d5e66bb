# Distill: one query, optimized on a public model that learns the answers to unattacked images
_catalog_: {family: transfer, origin: ours}
_target_: gcdbench.attacks.Distill
norm: linf
eps: ${dataset.tuned.eps_linf}
epochs: 5
