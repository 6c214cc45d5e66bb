# @package _global_
# The paper's Figure 2 and Theorem 4.4: that angle along a search on CIFAR-10
defaults:
  - override /dataset: cifar10

queries: 100
angles: [2656, 445, 9505, 332, 4168, 2364, 6097, 7, 7752, 4453]

hydra:
  sweeper:
    params:
      defense: gcd,aaa_sine
