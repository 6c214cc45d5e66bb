# Weave-l2 on labels: decision-based; scaled to the l2 ball
_catalog_: {family: decision, origin: ours}
_target_: gcdbench.attacks.InL2
eps: ${dataset.tuned.eps_l2}
attack:
  _target_: gcdbench.attacks.OnLabels
  attack:
    _target_: gcdbench.attacks.Weave
