# Spectral on labels: decision-based; smooth random probes at the boundary
_catalog_: {family: decision, origin: ours}
_target_: gcdbench.attacks.SpectralLabels
eps: ${dataset.tuned.eps_linf}
