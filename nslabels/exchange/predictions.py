"""Checking another model's predictions, and cutting them down to what an iteration stores."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nslabels.errors import listing
from nslabels.exchange import cells
from nslabels.exchange.sheets import Sheet
from nslabels.sources.entries import CONTROL, class_name
from nslabels.store import tables
from nslabels.store.labels import rest_share, translation

_SUM_TOLERANCE = 0.02  # lets probabilities be rounded to a few digits, or be in half precision
Columns = dict[str, Any]  # top_ids, top_probs, margin, entropy


def from_probs(sheet: Sheet, rows: pa.Table, column: str, classes: int, top_k: int) -> Columns:
    lists = rows[column].combine_chunks()
    if not hasattr(lists, "value_lengths"):
        lists = _split(cells.text(rows[column]).combine_chunks())
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    mend = "Give one probability for each line of --classes."
    sheet.refuse(rows, lengths != classes, f"{{}} probabilities for {classes:,} classes", mend, lengths)

    probs = cells.fractions(pa.chunked_array([lists.flatten()])).reshape(-1, classes)
    mend = "Give probabilities, not logits or scores: apply a softmax."
    sheet.refuse(rows, ~np.isfinite(probs).all(1), "a probability is not a finite number", "Mend or remove the row.")
    sheet.refuse(rows, (probs < 0).any(1), "a probability is negative", mend)
    sums = probs.sum(1)
    sheet.refuse(rows, abs(sums - 1) > _SUM_TOLERANCE, "the probabilities sum to {}, not 1", mend, sums.round(4))
    # Rows that are right already keep their exact values, and so their ties.
    probs = np.where(abs(sums - 1)[:, None] > 1e-5, probs / sums[:, None], probs).clip(max=1)

    kept = max(top_k, 2)
    ids = np.sort(np.argpartition(-probs, kept - 1, axis=1)[:, :kept], axis=1)
    ids = np.take_along_axis(ids, np.argsort(-np.take_along_axis(probs, ids, 1), axis=1, stable=True), 1)
    top = np.take_along_axis(probs, ids, 1)
    return _columns(ids[:, :top_k], top[:, :top_k], top[:, 0] - top[:, 1], _entropy(probs).sum(1))


def from_labels(sheet: Sheet, rows: pa.Table, label: str, conf: str, classes: list[str], numbered: bool) -> Columns:
    """With `numbered`, a label that is no class's name may be its position."""
    written = sheet.required_text(rows, label).combine_chunks().dictionary_encode()
    names = [class_name(name) for name in written.dictionary.to_pylist()]
    garbled = np.array([bool(CONTROL.search(name)) for name in names])[written.indices.to_numpy()]
    sheet.refuse(rows, garbled, "the label has a line break or another control character in it", "Remove it.")
    known = translation(names, classes)
    if numbered and (known < 0).all():
        known = translation(names, [str(number) for number in range(len(classes))])
    ids = known[written.indices.to_numpy()]
    sheet.refuse(rows, ids < 0, "unknown class {}", f"The classes are: {listing(classes)}.", written)

    top = cells.fractions(rows[conf])[:, None]
    bad = ~((top >= 0) & (top <= 1))[:, 0]
    sheet.refuse(rows, bad, f"{conf} is {{}}", "It must be a number from 0 to 1.", rows[conf])
    rest = rest_share(top, len(classes))
    entropy = _entropy(top) + (len(classes) - 1) * _entropy(rest)
    return _columns(ids[:, None], top, (top - rest).clip(0)[:, 0], entropy[:, 0])


def _split(texts: pa.Array) -> pa.Array:
    """Lists as JSON or NumPy print them, or parted by semicolons, in which case a comma is a decimal point."""
    bare = pc.utf8_trim(texts, "[]() \n")
    by_semicolon = pc.split_pattern_regex(bare, r"\s*;\s*")
    return pc.if_else(pc.match_substring(bare, ";"), by_semicolon, pc.split_pattern_regex(bare, r"[,\s]+"))


def _entropy(probs: NDArray[Any]) -> NDArray[Any]:
    terms: NDArray[Any] = -probs * np.log(probs.clip(1e-300))
    return terms


def _columns(ids: NDArray[Any], probs: NDArray[Any], margin: NDArray[Any], entropy: NDArray[Any]) -> Columns:
    return {
        "top_ids": tables.list_column(ids.astype(np.int32)),
        "top_probs": tables.list_column(probs.astype(np.float32)),
        "margin": margin.astype(np.float32),
        "entropy": entropy.astype(np.float32),
    }
