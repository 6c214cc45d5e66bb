# EOT: Square on the mean scores of k queries per point
_catalog_: {family: adaptive, origin: published}
_target_: gcdbench.attacks.EOT
k: 10
attack:
  _target_: gcdbench.attacks.Square
  eps: ${dataset.tuned.eps_linf}
  p_init: ${dataset.tuned.square_p}
eps: ${attack.attack.eps}
