# Camouflage, at once: submits its top-ranked grating as the first query
_catalog_: {family: evasion, origin: ours}
_target_: gcdbench.attacks.Camouflage
eps: ${dataset.tuned.eps_linf}
scouts: 0
patience: 990
