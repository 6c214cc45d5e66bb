# Weave on labels: decision-based; scales Weave's proposals to the boundary
_catalog_: {family: decision, origin: ours}
_target_: gcdbench.attacks.OnLabels
attack:
  _target_: gcdbench.attacks.Weave
  eps: ${dataset.tuned.eps_linf}
eps: ${attack.attack.eps}
