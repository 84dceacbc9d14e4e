"""The SQL of one selection, which `--explain` prints and the manifest's record keeps."""

from nslabels.store.connection import Connection, Relation


class Script:
    """Runs a selection's statements and keeps their text. Each defines one relation, whose name is returned."""

    def __init__(self, db: Connection) -> None:
        self.db = db
        self.text = ""

    def view(self, name: str, comment: str, select: str) -> Relation:
        return self._create("VIEW", name, comment, select)

    def table(self, name: str, comment: str, select: str) -> Relation:
        return self._create("TABLE", name, comment, select)

    def _create(self, kind: str, name: str, comment: str, select: str) -> Relation:
        comments = "".join(f"-- {line}\n" for line in comment.splitlines())
        statement = f"{comments}CREATE {kind} {name} AS\n{select.strip()};\n\n"
        self.db.execute(statement)
        self.text += statement
        return Relation(name)
