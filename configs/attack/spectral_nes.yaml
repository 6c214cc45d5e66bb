# Spectral NES: smooth random probes, so that noise averages out
_catalog_: {family: score, origin: ours}
_target_: gcdbench.attacks.SpectralNES
eps: ${dataset.tuned.eps_linf}
probe_scale: 1
bandwidth_rate: 0.5
