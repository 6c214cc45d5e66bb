# Bands-l2, scale-free: on a margin that is invariant to the scale of the logits
_catalog_: {family: score, origin: ours}
defaults:
  - bands_l2
  - _self_

loss: scale_free
