# AAA, sine: serves a sine function of the margin
_target_: gcdbench.defenses.AAA
shape: sine
tau: 4.0
amplitude: 0.7
calibration: 5.0
rate: 0.1
iterations: 100
