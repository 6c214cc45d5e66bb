# Blinded: estimates gradients on augmented copies, to evade a stateful defense
_catalog_: {family: evasion, origin: ours}
_target_: gcdbench.attacks.Blinded
eps: ${dataset.tuned.eps_linf}
finals: [290, 990]  # the query counts at which it submits its candidate
rate: 0.1
