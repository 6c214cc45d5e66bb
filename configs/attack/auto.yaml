# Auto: Square that selects its loss from a few probe queries
_catalog_: {family: adaptive, origin: ours}
_target_: gcdbench.attacks.Auto
patience: 40
attack:
  _target_: gcdbench.attacks.Square
  eps: ${dataset.tuned.eps_linf}
  p_init: ${dataset.tuned.square_p}
eps: ${attack.attack.eps}
