# Input noise: adds Gaussian noise to the image (iRND)
_target_: gcdbench.defenses.InputNoise
sigma: 0.01
