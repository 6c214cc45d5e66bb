# CGBA: decision-based; searches a semicircle toward the boundary's estimated normal
_catalog_: {family: decision, origin: published}
_target_: gcdbench.attacks.CGBA
norm: l2
eps: ${dataset.tuned.eps_l2}
probes: 30
frequency_divisor: 4
