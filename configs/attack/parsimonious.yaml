# Parsimonious: greedily flips the signs of blocks, from coarse to fine
_catalog_: {family: score, origin: published}
_target_: gcdbench.attacks.Parsimonious
norm: linf
eps: ${dataset.tuned.eps_linf}
side: null  # about an eighth of the image side
group_size: 64
