"""What people decide about images and classes: recording it, listing it and taking it back."""
