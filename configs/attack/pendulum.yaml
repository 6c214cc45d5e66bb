# Pendulum: Square that reverses the sign of its loss after k failures
_catalog_: {family: adaptive, origin: published}
_target_: gcdbench.attacks.Pendulum
k: 10
attack:
  _target_: gcdbench.attacks.Square
  eps: ${dataset.tuned.eps_linf}
  p_init: ${dataset.tuned.square_p}
eps: ${attack.attack.eps}
