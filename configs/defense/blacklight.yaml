# Blacklight: rejects a query that shares many pixel hashes with an earlier one
_target_: gcdbench.defenses.Blacklight
capacity: 10000
window: null  # 20, or 50 for large images
stride: null  # 1, or 25 for large images
quantum: 50
hashes: 50
shared: 25
salt: 0
