# UniG: scales the pooled features by random factors that unify their gradients
_target_: gcdbench.defenses.UniG
delta: ${oc.select:dataset.tuned.unig.delta,0.5}
rate: ${oc.select:dataset.tuned.unig.rate,10.0}
steps: 1
