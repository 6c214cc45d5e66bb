# Spectral FD, matched: repeats each candidate; aimed at a random choice among few transformations
_catalog_: {family: score, origin: ours}
defaults:
  - spectral_fd
  - _self_

reference_count: 50
probes_per_candidate: 260
first_sweep_length: 260
probe_scale: 0.12
