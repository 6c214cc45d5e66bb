# GCD: the Gradient Confusion Defense, which keeps the predicted class but alters the scores to mislead attacks
_target_: gcdbench.defenses.GCD
xi: 0.5
solver: exact  # trust_constr is the paper's solver
jacobian: full
bounded: false
