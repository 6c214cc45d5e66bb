# DLD: serves a margin that alternates between a rising and a falling function of the true one
_target_: gcdbench.defenses.DLD
period: 6.0
split: 0.3
dash: 0.04
high_share: 0.5
random_branch: false
