# Square, reversed: maximizes the negated margin; aimed at GCD
_catalog_: {family: score, origin: ours}
defaults:
  - square_linf
  - _self_

loss: reverse
