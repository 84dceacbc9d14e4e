"""Tables in and out: predictions, corrections and exports."""
