# Counter-Samples: adds noise to the image, then descends the loss of its predicted class
_target_: gcdbench.defenses.CounterSamples
sigma: 0.01
rate: 0.03
steps: 10
