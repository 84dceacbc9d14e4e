"""Views of the labels: drift, pictures, neighbours and the report. None needs torch."""
