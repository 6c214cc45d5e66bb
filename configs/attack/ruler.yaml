# Ruler: measures how the margin is transformed, and runs Weave on the inverse
_catalog_: {family: adaptive, origin: ours}
_target_: gcdbench.attacks.Ruler
loss: log_margin
scouting: 100
attack:
  _target_: gcdbench.attacks.Weave
  eps: ${dataset.tuned.eps_linf}
eps: ${attack.attack.eps}
