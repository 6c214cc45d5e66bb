# Top scores: replies with only the five highest scores
_target_: gcdbench.defenses.TopK
k: 5
