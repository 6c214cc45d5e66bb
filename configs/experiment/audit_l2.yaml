# @package _global_
# The same audit under an l2 threat model
clean_samples: 1000
race: true

suite:
  always: square_l2,bands_l2,bands_wide_l2,bands_reverse_l2,bands_tail_l2,bands_scale_free_l2,bands_slope_l2,weave_l2,bands_labels_l2,weave_labels_l2
  refusals: blinded_l2,distill_l2
  surrogates: transfer_l2

hydra:
  sweeper:
    params:
      defense: none,gcd,label_only
      attack: ${suite.always},${suite.refusals},${suite.surrogates}
