# Rounded scores: rounds the scores to two decimals
_target_: gcdbench.defenses.Rounded
decimals: 2
