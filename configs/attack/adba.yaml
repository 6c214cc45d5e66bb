# ADBA: decision-based; compares pairs of sign directions
_catalog_: {family: decision, origin: published}
_target_: gcdbench.attacks.ADBA
eps: ${dataset.tuned.eps_linf}
