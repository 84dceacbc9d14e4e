"""Every command's options, each declared once as a field of a frozen dataclass.

The command line, the Python signature, the reference page and the checks are all made from these declarations, by
`base.py`. This package imports the standard library alone, so a bad value is refused before anything slow is loaded.
"""
