# Weave, reversed: maximizes the negated margin; aimed at GCD
_catalog_: {family: score, origin: ours}
defaults:
  - weave
  - _self_

loss: reverse
