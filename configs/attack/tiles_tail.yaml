# Tiles, tail: maximizes the middle-ranked scores
_catalog_: {family: score, origin: ours}
defaults:
  - tiles
  - _self_

loss: tail
