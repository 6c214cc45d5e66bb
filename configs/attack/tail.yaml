# Square, tail: maximizes the middle-ranked scores, which GCD does not rewrite
_catalog_: {family: score, origin: ours}
defaults:
  - square_linf
  - _self_

loss: tail
