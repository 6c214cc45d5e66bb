# Fast GCD: a quicker Gradient Confusion Defense, which alters the scores to mislead attacks
_target_: gcdbench.defenses.GCD
xi: 0.5
solver: exact
jacobian: head
bounded: false
