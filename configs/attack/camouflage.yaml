# Camouflage: scores several gratings on augmented copies, and submits the best
_catalog_: {family: evasion, origin: ours}
_target_: gcdbench.attacks.Camouflage
eps: ${dataset.tuned.eps_linf}
scouts: 8
patience: 990  # the largest query history that it flushes
