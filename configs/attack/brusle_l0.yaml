# BruSLe: replaces a few pixels
_catalog_: {family: score, origin: published}
_target_: gcdbench.attacks.BruSLe
k: ${dataset.tuned.pixels}
lambda_init: 0.01
