"""Where images come from, and `add`, which registers them."""
