"""Corruptions, perturbations and attacks: the measures that `eval` takes beyond clean accuracy."""
