# No defense: the model's own probabilities
_target_: gcdbench.defenses.NoDefense
