# Bands-l2 on labels: decision-based; probes at a radius that tracks the boundary
_catalog_: {family: decision, origin: ours}
_target_: gcdbench.attacks.LabelBands
norm: l2
eps: ${dataset.tuned.eps_l2}
sigma: 0.7
eta: 0.05
