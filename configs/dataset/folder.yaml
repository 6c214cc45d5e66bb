# Your images: at dataset.path, as class directories, a flat directory, arrays or parquet shards
defaults:
  - override /model@_global_.model: custom

_target_: gcdbench.data.sources.Folder
path: null
labels: null        # a label file, unless it is the only one in dataset.path; or an array or a column
classes: null       # the model's class names in order, or `sorted`
label_offset: null  # added to each class index: -1 for labels from 1, 1 for a background class
split: null         # of parquet shards or a .npz file, such as test
rows: null          # [start,stop] of an array or of shards
tuned:  # what the attacks' configs read
  eps_linf: 0.05
  eps_l2: 1.0
  pixels: 4
  square_p: 0.05
  bandit: {eta_linf: 0.01, eta_l2: 0.01, sigma: 0.01, kappa: 0.392, prior_size: 20}
  nes: {eta_linf: 0.01, eta_l2: 0.01, q: 30}
