"""Looking after a store: checking it, and reclaiming its space."""
