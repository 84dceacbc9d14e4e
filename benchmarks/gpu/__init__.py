"""Checking and measuring nslabels on a GPU machine, which need have no network."""
