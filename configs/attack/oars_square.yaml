# OARS Square: Square that calibrates its window count from rejections
_catalog_: {family: evasion, origin: published}
_target_: gcdbench.attacks.OARSSquare
eps: ${dataset.tuned.eps_linf}
p_init: ${dataset.tuned.square_p}
