"""The commands and their help. Nothing slow is imported until one runs."""

import typer

from nslabels.cli.commands import images, labels, learning, looking, upkeep

app = typer.Typer(
    help="Noisy Student training with pseudo-labels that you can query.\n\n"
    "The loop: add images, train a teacher, infer labels, query a manifest, train a student, and again. "
    "`nslabels run` does it all. "
    "`nslabels demo` shows it on digits.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for group in (images, learning, labels, looking, upkeep):
    app.add_typer(group.app)
