# Spectral NES, wide: larger and smoother probes, against strong noise
_catalog_: {family: score, origin: ours}
defaults:
  - spectral_nes
  - _self_

probe_scale: 4
bandwidth_rate: 0.1
