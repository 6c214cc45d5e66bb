# Blinded-l2: Blinded, in the largest cube within the l2 ball
_catalog_: {family: evasion, origin: ours}
_target_: gcdbench.attacks.InL2
eps: ${dataset.tuned.eps_l2}
attack:
  _target_: gcdbench.attacks.Blinded
