# Bands-l2, slope: corrects small probes for the local slope of a transformed margin; aimed at AAA
_catalog_: {family: adaptive, origin: ours}
_target_: gcdbench.attacks.SlopeBands
norm: l2
eps: ${dataset.tuned.eps_l2}
loss: log_margin
sigma: 0.06
radial_step: 0.025
