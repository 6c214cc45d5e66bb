# Blend: mixes the scores with random ones
_target_: my_defense.Blend
weight: 0.3
