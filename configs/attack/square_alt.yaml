# Square, other margin: on the margin that the paper does not use against the defense
_catalog_: {family: score, origin: published}
defaults:
  - square_linf
  - _self_

_name_: square_linf
loss: other_margin
