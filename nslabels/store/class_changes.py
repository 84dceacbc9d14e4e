"""What `classes` has done to the class names, as one mapping from any name that was ever used to today's."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc


@dataclass(frozen=True)
class ClassChanges:
    """A former name always means the class that it became, so a folder, a model or an iteration may go on using it."""

    aliases: dict[str, str] = field(default_factory=dict)  # former name -> today's
    dropped: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)  # they exist though no image may have them yet
    merges: int = 0  # how many have been made or undone: names from either side of one don't correspond one to one

    def current(self, name: str) -> str | None:
        """Return the class that `name` means today, or None if that was dropped."""
        name = self.aliases.get(name, name)
        return None if name in self.dropped else name

    def renamed(self, names: Iterable[str]) -> list[str]:
        """Return a model's or an iteration's classes by today's names.

        Outputs that were merged keep their own names, since the names in such a list must be distinct.
        """
        pairs = [(name, self.aliases.get(name, name)) for name in names]
        uses = Counter(new for _, new in pairs)
        return [new if uses[new] == 1 else old for old, new in pairs]

    def aliased(self, names: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return a column of names with each former name replaced. Dropped classes stay."""
        if not self.aliases:
            return names
        places = pc.index_in(names, pa.array(self.aliases.keys()))
        return pc.coalesce(pa.array(self.aliases.values()).take(places), names)

    def differing(self, other: "ClassChanges") -> list[str]:
        """Return the names that mean something else under `other`."""
        names = {*self.aliases, *self.dropped, *other.aliases, *other.dropped}
        return sorted(name for name in names if self.current(name) != other.current(name))

    def with_class(self, name: str) -> "ClassChanges":
        return replace(
            self,
            aliases={former: new for former, new in self.aliases.items() if former != name},
            dropped=[other for other in self.dropped if other != name],
            added=list(dict.fromkeys([*self.added, name])),
        )

    def with_alias(self, old: str, new: str) -> "ClassChanges":
        """Return the changes once `old` has been renamed to `new`, or merged into it."""
        aliases = {former: new if name == old else name for former, name in self.aliases.items()} | {old: new}
        aliases.pop(new, None)
        added = dict.fromkeys(new if name == old else name for name in self.added)
        return replace(self, aliases=aliases, added=list(added))

    def without_class(self, name: str) -> "ClassChanges":
        return replace(self, dropped=[*self.dropped, name], added=[other for other in self.added if other != name])
