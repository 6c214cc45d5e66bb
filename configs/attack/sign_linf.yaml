# SignHunter: flips the signs in blocks of decreasing size, with its authors' acceptance rule
_catalog_: {family: score, origin: published}
_target_: gcdbench.attacks.SignHunter
norm: linf
eps: ${dataset.tuned.eps_linf}
relative: true
