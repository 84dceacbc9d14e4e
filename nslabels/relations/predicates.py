"""Checking a user's SQL condition before it goes into a statement of ours."""

import re

import duckdb

from nslabels.errors import require
from nslabels.relations.definitions import define_relations
from nslabels.relations.views import Views
from nslabels.store.records import Iteration

NO_DISTANCES = "This iteration has no `distance`. It needs labelled images, and `nslabels infer --embeddings`."


def check_predicate(views: Views, predicate: str, relation: str, iteration: Iteration | None = None) -> None:
    """Refuse anything but a repeatable condition on `relation`, and define the relations that it names."""
    kind = _checked_type(views, predicate, relation, iteration)
    require(kind == "BOOLEAN", f"The predicate must be a condition, such as `conf > 0.3`; `{predicate}` is a {kind}.")


def check_number(views: Views, expression: str, relation: str, iteration: Iteration | None = None) -> None:
    """Refuse anything but a repeatable number for each row of `relation`, and define the relations that it names."""
    kind = _checked_type(views, expression, relation, iteration)
    numeric = re.fullmatch(r"FLOAT|DOUBLE|DECIMAL\(.*\)|\w*INT(EGER)?", kind)
    require(numeric, f"The weight must be a number, such as `conf`; `{expression}` is a {kind}.")


def _checked_type(views: Views, expression: str, relation: str, iteration: Iteration | None) -> str:
    # Parsing it alone proves that it is one expression, which can't reach outside its brackets.
    code = re.sub(r"'[^']*'", "''", str(duckdb.SQLExpression(expression)))
    require(
        not re.search(r"\b(random|gen_random_uuid|uuid(v\d)?)\"?\(|\b(USING |TABLE)SAMPLE\b", code),
        "A random predicate would give other rows each time. For a sample, use one like `hash(id) % 10 = 0`.",
    )
    if iteration and not iteration.distances:
        require(not re.search(r"\bdistance\b", code, re.IGNORECASE), NO_DISTANCES)
    define_relations(views, expression)
    try:
        return str(views.db.sql(f"SELECT (\n{expression}\n) FROM {relation}").types[0])
    except duckdb.BinderException as error:
        require(
            '"true_label"' not in str(error),
            "A predicate can't see true_label: a selection must not use the answers. Inspect it with `nslabels sql`.",
        )
        raise
