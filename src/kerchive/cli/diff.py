"""`kerchive diff`."""

import click

import kerchive
from kerchive.cli import options, output
from kerchive.cli.output import Exit

_STYLES = {"added": "green", "removed": "red", "changed": "yellow", "renamed": "cyan"}


@click.command()
@click.argument("a")
@click.argument("b")
@options.common
def diff(a: str, b: str, as_json: bool, storage: options.Storage) -> None:
    """Show how two files differ, in their layers and their tensors.

    The exit code is 1 if they differ.

    \b
    Examples:
      kerchive diff before.h5 after.h5
      kerchive diff run/step-000000500.h5 run
    """
    report = kerchive.diff(a, b, storage_options=storage)
    if as_json:
        output.as_json({"same": not report, **vars(report)})
    else:
        if report.architecture:
            output.table(("Architecture",), ([change] for change in report.architecture))
            output.line()
        if rows := [((kind, _STYLES[kind]), path, what) for kind, path, what in report.rows()]:
            output.table(("", "Tensor", "Details"), rows, "|")
            output.line()
        output.line(report.summary())
    raise click.exceptions.Exit(Exit.CHECK_FAILED if report else Exit.DONE)
