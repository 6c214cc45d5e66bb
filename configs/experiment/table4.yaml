# @package _global_
# The paper's Table 4: EOT and Pendulum on ViT-B/16, with plain Square beside them
defaults:
  - override /dataset: imagenet

protocol: paper
samples: 1000
clean_samples: 1000

hydra:
  sweeper:
    params:
      model: vit_b16
      defense: aaa_sine,rls,gcd
      attack: square_linf,eot,pendulum
