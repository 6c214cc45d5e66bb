# Bands-l2, reversed: maximizes the negated margin; aimed at GCD
_catalog_: {family: score, origin: ours}
defaults:
  - bands_l2
  - _self_

loss: reverse
