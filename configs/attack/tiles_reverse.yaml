# Tiles, reversed: maximizes the negated margin
_catalog_: {family: score, origin: ours}
defaults:
  - tiles
  - _self_

loss: reverse
