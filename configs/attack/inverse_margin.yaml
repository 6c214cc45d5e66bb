# Inverse margin: tabulates a discontinuous map of the margin, and runs Weave on the inverse
_catalog_: {family: adaptive, origin: ours}
_target_: gcdbench.attacks.InverseMargin
loss: log_margin
scouting: 20
attack:
  _target_: gcdbench.attacks.Weave
  eps: ${dataset.tuned.eps_linf}
eps: ${attack.attack.eps}
