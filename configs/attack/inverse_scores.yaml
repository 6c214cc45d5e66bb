# Inverse scores: solves the defense's code for the logits, and runs Spectral FD on them
_catalog_: {family: adaptive, origin: ours}
_target_: gcdbench.attacks.InverseScores
attack:
  _target_: gcdbench.attacks.SpectralFD
  eps: ${dataset.tuned.eps_linf}
eps: ${attack.attack.eps}
