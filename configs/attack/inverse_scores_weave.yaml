# Inverse scores with Weave: solves the defense's code for the logits, and runs Weave on them
_catalog_: {family: adaptive, origin: ours}
_target_: gcdbench.attacks.InverseScores
loss: log_margin
attack:
  _target_: gcdbench.attacks.Weave
  eps: ${dataset.tuned.eps_linf}
eps: ${attack.attack.eps}
