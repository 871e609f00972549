"""`kerchive diff`."""

import click

from kerchive.cli import options, output
from kerchive.cli.change_tree import ChangeTree
from kerchive.cli.output import Exit
from kerchive.tools.diff import compare


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--all", "everything", is_flag=True, help="List every difference.")
@options.opening_up
@options.base
@options.common
def diff(
    a: str,
    b: str,
    everything: bool,
    only: tuple[str, ...],
    depth: int | None,
    base: str | None,
    as_json: bool,
    storage: options.Storage,
) -> None:
    """Show how two files differ, by layer: the weights first, and then the training state.

    The exit code is 1 if they differ.

    \b
    Examples:
      kerchive diff before.h5 after.h5
      kerchive diff before.h5 after.h5 --only '*lora*'
      kerchive diff run/step-000000500.h5 run
    """
    comparison = compare(a, b, only, storage, base)
    report = comparison.report
    if as_json:
        output.as_json({"same": not report, **vars(report)})
    else:
        ChangeTree(comparison).show(
            depth,
            whole=everything or bool(only),
            with_state=everything or comparison.b.names_state(only),
        )
        if only:
            output.line("Nothing but what --only matches was compared.")
        if comparison.a.is_native != comparison.b.is_native and comparison.a.layers:
            output.line("The formats differ, so the layers' settings were not compared.")
    raise click.exceptions.Exit(Exit.CHECK_FAILED if report else Exit.DONE)
