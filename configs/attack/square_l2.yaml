# Square-l2: random search over square windows
_catalog_: {family: score, origin: published}
_target_: gcdbench.attacks.Square
norm: l2
eps: ${dataset.tuned.eps_l2}
p_init: ${dataset.tuned.square_p}
