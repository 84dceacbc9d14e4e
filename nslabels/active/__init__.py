"""Spending a person's time well: which images to label next, and which labels to check. Only embedding needs torch."""
