# Square-linf: random search over square windows
_catalog_: {family: score, origin: published}
_target_: gcdbench.attacks.Square
norm: linf
eps: ${dataset.tuned.eps_linf}
p_init: ${dataset.tuned.square_p}
