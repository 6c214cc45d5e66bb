# Tiles, textured: wide probes, with tiles of the best fine texture
_catalog_: {family: score, origin: ours}
defaults:
  - tiles_wide
  - _self_

opening: 16
