# Lookalike (experimental): rejects a query whose activations are anomalous or similar to those of earlier queries
_target_: gcdbench.defenses.Lookalike
refusals: 0.8  # the target false-positive rate, in percent
capacity: 5000
eps: 8/255     # the norm of the textures that its detector is trained on
layers: 10
seed: 0
