# Square, scale-free: maximizes a margin that is invariant to the scale of the logits
_catalog_: {family: score, origin: ours}
defaults:
  - square_linf
  - _self_

loss: scale_free
