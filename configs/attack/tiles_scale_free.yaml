# Tiles, scale-free: wide probes, on a margin that is invariant to the scale of the logits
_catalog_: {family: score, origin: ours}
defaults:
  - tiles_wide
  - _self_

loss: scale_free
