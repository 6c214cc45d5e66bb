# @package _global_
# The paper's Table 1: 7 defenses x 6 attacks on CIFAR-10
defaults:
  - override /dataset: cifar10

protocol: paper
samples: 1000
clean_samples: 1000

hydra:
  sweeper:
    params:
      defense: none,irnd,ornd,rfd,rls,aaa_sine,gcd
      attack: bandit_l2,bandit_linf,square_l2,square_linf,sign_linf,brusle_l0
