"""Using a model: `predict`, `load_model`, `export` and the promise of --min-precision."""
