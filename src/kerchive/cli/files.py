"""`kerchive verify` and `kerchive diff`."""

from typing import Any

import click

import kerchive
from kerchive import locations
from kerchive.cli import options, output
from kerchive.cli.output import Exit
from kerchive.errors import FormatError, KerchiveError, VersionError

_STYLES = {"added": "green", "removed": "red", "changed": "yellow", "renamed": "cyan"}


@click.command()
@click.argument("sources", nargs=-1, required=True)
@options.common
def verify(sources: tuple[str, ...], as_json: bool, storage: options.Storage) -> None:
    """Check every checksum of files or runs, and name what is damaged.

    The exit code is 1 if anything is damaged, or is not a model file.

    \b
    Examples:
      kerchive verify model.h5 other.keras
      kerchive verify s3://bucket/run
    """
    results: list[dict[str, Any]] = []
    code = Exit.DONE
    for source in sources:
        try:
            report = kerchive.verify(source, storage_options=storage)
        except KerchiveError as error:
            is_damage = isinstance(error, FormatError) and not isinstance(error, VersionError)
            code = max(code, Exit.CHECK_FAILED if is_damage else Exit.FAILED)
            problem = {"error": str(error), "damaged": getattr(error, "damaged", ())}
            results.append({"source": locations.label(source), "ok": False, **problem})
            output.complain("error", error)
        else:
            results.append({"source": report.source, "ok": True, **vars(report)})
            if not as_json:
                output.line(str(report))
    if as_json:
        output.as_json({"ok": code is Exit.DONE, "results": results})
    raise click.exceptions.Exit(code)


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
