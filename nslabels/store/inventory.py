"""The names of the tables that a store has made, so that a lost table can be told from one that was never written.

Each is an empty marker file, which needs no commit and takes no space.
"""

from nslabels import fs

_FOLDER = ".tables"
_CATALOG = "catalog.lance"


def note_table(uri: str) -> None:
    """Record that a table has had its first commit. A table outside a store is not recorded."""
    store, _, folder = uri.rpartition("/")
    if fs.is_folder(f"{store}/{_CATALOG}"):
        fs.write(f"{store}/{_FOLDER}/{folder.removesuffix('.lance')}", b"")


def forget_table(store: str, name: str) -> None:
    """Record that a table is being removed on purpose."""
    fs.remove_file(f"{store}/{_FOLDER}/{name}")


def noted_tables(store: str) -> list[str]:
    """Return the names of the tables that the store should have. Those made before format 3 are not among them."""
    return sorted(name for name in fs.children(f"{store}/{_FOLDER}") if not name.startswith("."))
