# Spectral NES, refined: then a greedy search; aimed at quantized inputs
_catalog_: {family: score, origin: ours}
_target_: gcdbench.attacks.SpectralRefine
eps: ${dataset.tuned.eps_linf}
