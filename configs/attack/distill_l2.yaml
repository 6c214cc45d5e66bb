# Distill-l2: one query, optimized on a public model that learns the answers to unattacked images
_catalog_: {family: transfer, origin: ours}
_target_: gcdbench.attacks.Distill
norm: l2
eps: ${dataset.tuned.eps_l2}
epochs: 5
