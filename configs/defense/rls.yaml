# Logit scaling: multiplies the logits by a random number (RLS)
_target_: gcdbench.defenses.RandomLogitScaling
low: 0.5
high: 10.0
