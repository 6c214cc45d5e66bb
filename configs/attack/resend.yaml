# Resend: repeats the clean image, to measure the success rate of noise alone
_catalog_: {family: score, origin: ours}
_target_: gcdbench.attacks.Resend
norm: linf
eps: ${dataset.tuned.eps_linf}
