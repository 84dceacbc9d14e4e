"""What `classes` has done to the class names, as one mapping from any name that was ever used to today's."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ClassChanges:
    """A former name always means the class that it became, so a folder, a model or an iteration may go on using it."""

    aliases: dict[str, str] = field(default_factory=dict)  # former name -> today's
    dropped: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)  # they exist though no image may have them yet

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
