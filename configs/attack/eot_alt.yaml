# EOT, other margin: on the margin that the paper does not use against the defense
_catalog_: {family: adaptive, origin: published}
defaults:
  - eot
  - _self_

_name_: eot
loss: other_margin
