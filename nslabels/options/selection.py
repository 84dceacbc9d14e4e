"""The options of the commands that read the labels with SQL."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from nslabels.errors import require
from nslabels.options.base import Location, Option, Options
from nslabels.options.shared import IterationNumber

RULES = "Selection rules"
MAX_SAMPLES = 10**12
DEFAULT_MANIFEST = "manifest.lance"
Prior = Literal["auto", "labeled", "equal"]


@dataclass(frozen=True, kw_only=True)
class RuleOptions(Options):
    """The selection rules that `query` and `run` both take."""

    top_share: Annotated[
        float | None, Option("Keep this share of each class, the most confident first.", RULES, above=0, max=1)
    ] = None
    adaptive: Annotated[
        bool, Option("Give each class a threshold of its own, lower for those that the teacher finds hard.", RULES)
    ] = False
    weight: Annotated[
        str | None,
        Option("A SQL expression, such as conf, for how much each image counts in the loss.", RULES, metavar="SQL"),
    ] = None

    def check_balance(self, balance: int | str | None) -> None:
        require(
            self.top_share is None or not isinstance(balance, int),
            "--balance N already says how many of each class to keep. Leave out --top-share, or use --balance auto.",
        )


@dataclass(frozen=True)
class QueryOptions(RuleOptions):
    """Filter and balance the pool's labels into a manifest to train on."""

    examples = ('nslabels query "conf > 0.3" --balance 130000',)

    predicate: Annotated[
        str | None, Option("A SQL condition on the columns of `labels`, such as conf > 0.3. Default: every image.")
    ] = None
    _: KW_ONLY
    balance: Annotated[
        int | Literal["auto"] | None,
        Option(
            "Samples for each class: its most confident images, repeated if it has too few. With auto, each class "
            "gets its estimated share of the pool. Default: every candidate once.",
            min=1,
            max=MAX_SAMPLES,
        ),
    ] = None
    max_repeat: Annotated[int | None, Option("The most times that one image may appear.", min=1)] = None
    align: Annotated[
        Prior | None,
        Option(
            "Distribution alignment: rescale the labels until the classes have the pool's estimated shares, the "
            "labelled set's, or equal ones. The predicate and the student get the rescaled labels.",
            RULES,
        ),
    ] = None
    in_domain: Annotated[
        bool, Option("Leave out out-of-distribution images, if there are many. It goes by `distance`.", RULES)
    ] = False
    iteration: IterationNumber = None
    out: Annotated[
        Location | None,
        Option("Where to write a copy of the manifest. In Python, None keeps it in the store alone.", metavar="PATH"),
    ] = DEFAULT_MANIFEST
    dry_run: Annotated[
        bool, Option("Write nothing, and estimate on val how precise this selection and other thresholds would be.")
    ] = False
    explain: Annotated[bool, Option("Write nothing, and show the SQL that would select.")] = False

    def check(self) -> None:
        self.check_balance(self.balance)


@dataclass(frozen=True)
class SqlOptions(Options):
    """Run one read-only SQL statement.

    The relations are images, labels, latest, drift(a, b), manifest, classes, iterations, models, manifests, runs,
    metrics, predictions, robustness, corrections, decisions, label_issues and failures.
    """

    examples = ('nslabels sql "SELECT label_a, label_b, count(*) FROM drift(1, 2) WHERE flipped GROUP BY ALL"',)

    query: Annotated[str, Option("A DuckDB SELECT statement.")]
    _: KW_ONLY
    format: Annotated[Literal["table", "csv", "json", "parquet"], Option("How to print the rows.", only="cli")] = (
        "table"
    )
    manifest: Annotated[
        Location | None,
        Option("What the relation `manifest` shows. Default: ./manifest.lance, else the newest.", metavar="PATH"),
    ] = None
