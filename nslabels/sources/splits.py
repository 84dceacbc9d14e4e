"""A dataset's own splits: what their names mean, and which of them are read."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from nslabels.errors import NslabelsError, listing, require
from nslabels.options.images import Split
from nslabels.sources.entries import ReadOptions

# In the order of adding, so that an image that is in two of them is held out.
ORDER: tuple[Split, ...] = ("test", "val", "labeled", "unlabeled")
COLUMNS = ("split", "subset", "set", "data_set", "dataset", "partition", "usage", "phase")
_WORDS: dict[Split, str] = {
    "test": "test testing holdout heldout",
    "val": "val valid validation validate validating dev eval evaluation",
    "labeled": "train training trainval labeled labelled",
    "unlabeled": "pool unlabeled unlabelled unsupervised pred predict prediction",
}
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}
_FILLERS = "sets?|data(?:set)?|images?|imgs?|split|list|labels?|files|dir"
_SPLIT_WORD = re.compile(f"({'|'.join(_ROLES)})(?:{_FILLERS})?")

# What each of a source's splits is added as, by its name. The name None stands for images in no split, and the value
# None for whatever `--as` says. A split that is not a key is left out.
Plan = dict[str | None, Split | None]


def words(name: str) -> list[str]:
    """Return the words of a name in lower case: `segTrain_2017` has `seg` and `train`."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@lru_cache(4096)
def role_of(name: str) -> Split | None:
    """Return what a split of this name is for, if the name says."""
    roles = {_ROLES[found[1]] for word in words(name) if (found := _SPLIT_WORD.fullmatch(word))}
    if len(roles) > 1:
        roles.discard("unlabeled" if "labeled" not in roles else "labeled")
        return "unlabeled" if roles == {"unlabeled"} else None
    return next(iter(roles), None)


def other_words(name: str) -> list[str]:
    """Return the words of a split's name that say something else: `tube` for `test_tube`, none for `test_set`."""
    return [word for word in words(name) if not _SPLIT_WORD.fullmatch(word) and not re.fullmatch(_FILLERS, word)]


def most_held_out(names: Iterable[str | None]) -> str | None:
    """Return the split that an image belongs to, of all those that it is said to be in."""
    return min(filter(None, names), key=lambda name: ORDER.index(role_of(name) or "unlabeled"), default=None)


def matching(asked: str, names: Iterable[str | None]) -> list[str]:
    """Return the splits that `--split` means: the one of that name, or else those like it, as `valid` is to `val`."""
    present = list(filter(None, names))
    same = [name for name in present if name == asked] or [name for name in present if name.lower() == asked.lower()]
    if same or not role_of(asked) or other_words(asked):
        return same
    return [name for name in present if role_of(name) == role_of(asked)]


def is_split_column(name: str, values: Collection[str]) -> bool:
    return name == "split" or (name in COLUMNS and len(values) > 1 and all(map(role_of, values)))


def plan_splits(where: object, labelled: Mapping[str | None, bool], reading: ReadOptions, notes: list[str]) -> Plan:
    """Decide what to do with each of a source's splits. `labelled` says whether each has any labels."""
    names = sorted(filter(None, labelled))
    if reading.split is not None:
        chosen = matching(reading.split, names)
        present = f"Its splits are: {listing(names)}." if names else "To say what the images are for, use --as."
        require(chosen, f"{where} has no split called {reading.split}. {present}")
        return dict.fromkeys(chosen)

    roles: Plan = {name: role_of(name) for name in names}
    if labelled.get(None) and reading.needs_labels and set(roles.values()) & {"val", "test"} == set(roles.values()):
        roles[None] = "labeled"  # only the held-out images are marked
    can_train = any(labelled[name] for name, role in roles.items() if role == "labeled")
    is_dataset = reading.by_split and can_train and all(roles.values())
    if len(roles) < 2 or not (is_dataset or reading.needs_labels):
        return dict.fromkeys(labelled)
    if not is_dataset:
        raise NslabelsError(f"{where} has several splits ({listing(names)}). Choose one with --split.")

    for name, role in roles.items():
        if not labelled[name] and role != "unlabeled":
            roles[name] = "unlabeled"
            notes.append(f"The split {name} has no labels, so its images go to the pool.")
    if None in labelled and None not in roles:
        if reading.needs_labels:
            notes.append(f"Some images of {where} are in none of its splits ({listing(names)}), and are left out.")
        else:
            roles[None] = "unlabeled"
    return roles


def grouped_by_role(plan: Plan) -> list[tuple[Split | None, set[str | None]]]:
    """Return each role in a plan with the names of its splits, held-out ones first."""
    groups = [(role, {name for name in plan if plan[name] == role}) for role in (*ORDER, None)]
    return [group for group in groups if group[1]]
