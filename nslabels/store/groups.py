"""Groups: the values of a metadata column, such as a site or a patient, that are held out whole."""

from nslabels.store.connection import identifier


def group_key(column: str) -> str:
    """Return the SQL for the group that a row's value in `column` means.

    Sources spell one value in several ways (7, 007 and 7.0; a and A), and a leak is worse than leaving out too much.
    """
    text = f"lower(trim(nfc_normalize({identifier(column)}::VARCHAR)))"
    return rf"regexp_replace({text}, '^\+?0*(\d+?)(\.0+)?$', '\1')"
