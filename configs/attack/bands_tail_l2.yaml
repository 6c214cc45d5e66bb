# Bands-l2, tail: maximizes the middle-ranked scores
_catalog_: {family: score, origin: ours}
defaults:
  - bands_l2
  - _self_

loss: tail
