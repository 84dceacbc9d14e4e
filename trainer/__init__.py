"""Training one model (`train.py`), and self-training in rounds (`run.py`).

Read `run.self_train` for the method, and then `train.fit` for one model's training. That is built from `config` (the
defaults), `model` (the starting weights), `data` (the batches), `augment` (the input noise) and `loop` (the steps).
"""
