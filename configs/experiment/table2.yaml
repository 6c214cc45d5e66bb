# @package _global_
# The paper's Table 2: 6 defenses x 5 attacks on ImageNet, for two models
defaults:
  - override /dataset: imagenet

protocol: paper
samples: 1000
clean_samples: 1000

hydra:
  sweeper:
    params:
      model: resnet50,vit_b16
      defense: none,irnd,ornd,rls,aaa_sine,gcd
      attack: bandit_l2,bandit_linf,square_l2,square_linf,sign_linf
