"""Linear heads on frozen features, learnt from a few labels, from class names, and from the pool. No torch is needed.

`ensemble` labels a sample of the pool as well as it can, from every layer of every backbone. `linear` then distils
those labels into one linear head on one layer, which makes a plain model. `fit` does both for a store.
"""
