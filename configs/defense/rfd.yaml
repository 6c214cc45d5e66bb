# Feature noise: adds Gaussian noise to a hidden layer (RFD)
_target_: gcdbench.defenses.FeatureNoise
layer: ${oc.select:model.tuned.rfd_layer,null}  # null: chosen by fitting
sigma: ${oc.select:model.tuned.rfd_sigma,null}  # null: fitted so as to cost `drop`
drop: 1.0  # points of accuracy
