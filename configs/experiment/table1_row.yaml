# @package _global_
# Table 1 with the row of your defense=, beside shipped baselines for ResNet-20
defaults:
  - override /model: resnet20
  - override /dataset: cifar10

protocol: paper
samples: 200
clean_samples: 1000
baselines: [none, irnd, ornd, rfd, rls, aaa_sine, gcd]

hydra:
  sweeper:
    params:
      attack: bandit_l2,bandit_linf,square_l2,square_linf,sign_linf,brusle_l0
