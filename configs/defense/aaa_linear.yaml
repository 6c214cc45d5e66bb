# AAA, linear: serves a sawtooth function of the margin
_target_: gcdbench.defenses.AAA
shape: linear
tau: 4.0
calibration: 5.0
rate: 0.1
iterations: 100
