# Bands-l2, wide: larger probes, against noise and distorted scores
_catalog_: {family: score, origin: ours}
defaults:
  - bands_l2
  - _self_

sigma: 1.5
eta: 0.04
