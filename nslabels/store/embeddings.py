"""The tables of a teacher's features that iterations had before format 3. They are read, and no longer written."""

from nslabels.store.records import Iteration

COLUMN = "vector"


def table_name(iteration: Iteration) -> str:
    return f"embeddings_{iteration.number}"
