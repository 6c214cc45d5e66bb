# Label only: replies with the predicted class and no scores
_target_: gcdbench.defenses.LabelOnly
