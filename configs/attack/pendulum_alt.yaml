# Pendulum, other margin: on the margin that the paper does not use against the defense
_catalog_: {family: adaptive, origin: published}
defaults:
  - pendulum
  - _self_

_name_: pendulum
loss: other_margin
