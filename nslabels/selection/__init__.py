"""From an iteration of labels to a manifest."""
