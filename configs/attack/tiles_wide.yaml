# Tiles, wide: samples outside the epsilon-ball, against strong noise and quantization
_catalog_: {family: score, origin: ours}
defaults:
  - tiles
  - _self_

eta: 0.5
spread: 2
