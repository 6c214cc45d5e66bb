# No attack: only the defense's utility cost on clean images
_target_: null
