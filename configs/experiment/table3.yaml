# @package _global_
# The paper's Table 3: how far each defense moves the scores on ImageNet
defaults:
  - override /dataset: imagenet
  - override /attack: none

samples: 1000
clean_samples: ${samples}

hydra:
  sweeper:
    params:
      defense: irnd,ornd,rls,aaa_sine,gcd
