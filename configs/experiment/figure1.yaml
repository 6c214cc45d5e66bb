# @package _global_
# The paper's Figure 1: how far defenses turn the gradient on ImageNet
defaults:
  - override /dataset: imagenet

samples: 10
queries: 200
angles: true

hydra:
  sweeper:
    params:
      defense: gcd,aaa_sine,rls
