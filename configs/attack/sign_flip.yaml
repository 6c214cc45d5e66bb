# Sign Flip: decision-based; shrinks the perturbation and flips a few signs
_catalog_: {family: decision, origin: published}
_target_: gcdbench.attacks.SignFlip
eps: ${dataset.tuned.eps_linf}
