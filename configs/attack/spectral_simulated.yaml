# Spectral simulated: runs the defense's input transformation offline, and exploits its rounding
_catalog_: {family: adaptive, origin: ours}
_target_: gcdbench.attacks.InverseScores
attack:
  _target_: gcdbench.attacks.SpectralSimulated
  eps: ${dataset.tuned.eps_linf}
eps: ${attack.attack.eps}
