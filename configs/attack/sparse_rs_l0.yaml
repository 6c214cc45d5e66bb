# Sparse-RS: random search for a few pixels to replace
_catalog_: {family: score, origin: published}
_target_: gcdbench.attacks.SparseRS
k: ${dataset.tuned.pixels}
alpha: null  # 0.3, or 0.1 if targeted
schedule_length: ${queries}
