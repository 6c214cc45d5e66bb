# Speckle: flips scattered signs
_target_: my_attack.Speckle
eps: ${dataset.tuned.eps_linf}
share: 0.05
