# Logit noise: adds Gaussian noise to the logits (oRND)
_target_: gcdbench.defenses.OutputNoise
sigma: 1.0
