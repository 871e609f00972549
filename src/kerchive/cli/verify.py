"""`kerchive verify`."""

from typing import Any

import click

import kerchive
from kerchive import locations
from kerchive.cli import options, output
from kerchive.cli.output import Exit
from kerchive.errors import FormatError, KerchiveError, VersionError


@click.command()
@click.argument("sources", nargs=-1, required=True)
@options.base
@options.common
def verify(
    sources: tuple[str, ...], base: str | None, as_json: bool, storage: options.Storage
) -> None:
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
            report = kerchive.verify(source, base=base, storage_options=storage)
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
