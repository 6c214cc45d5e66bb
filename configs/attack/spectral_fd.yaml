# Spectral FD: finite differences along smooth patterns; aimed at robust models
_catalog_: {family: score, origin: ours}
_target_: gcdbench.attacks.SpectralFD
eps: ${dataset.tuned.eps_linf}
