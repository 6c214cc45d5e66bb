# Near-duplicates: rejects a query whose thumbnail is close to an earlier one
_target_: my_gate.NearDuplicates
radius: 0.03
