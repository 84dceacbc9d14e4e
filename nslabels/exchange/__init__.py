"""Tables in and out: predictions, corrections, exports, and the reading of files that people have saved."""
