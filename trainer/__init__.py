"""Training: `training.train` reads top to bottom and calls the rest."""
