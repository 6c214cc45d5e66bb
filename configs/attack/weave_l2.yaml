# Weave-l2: Weave, scaled to the l2 ball
_catalog_: {family: score, origin: ours}
_target_: gcdbench.attacks.InL2
eps: ${dataset.tuned.eps_l2}
attack:
  _target_: gcdbench.attacks.Weave
