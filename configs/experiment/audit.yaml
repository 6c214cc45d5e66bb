# @package _global_
# Every adaptive attack against your choice of defenses, and the worst case
clean_samples: 1000
race: true

suite:
  always: square_linf,weave,weave_reverse,ruler,inverse_margin,tiles,tiles_wide,tiles_textured,tiles_reverse,tiles_tail,tiles_scale_free,spectral_fd,spectral_fd_matched,spectral_nes,spectral_nes_wide,spectral_refine,inverse_scores,inverse_scores_weave,spectral_simulated,spectral_labels,stairs,weave_labels,adba
  refusals: oars_square,blinded,camouflage,camouflage_once,distill
  surrogates: transfer,transfer_high_decay,gfcs

hydra:
  sweeper:
    params:
      defense: none,gcd,label_only
      attack: ${suite.always},${suite.refusals},${suite.surrogates}
