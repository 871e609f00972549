"""What `kerchive ls` and `kerchive prune` share."""

from collections.abc import Callable
from typing import Any

import click

from kerchive import locations
from kerchive.cli import options, output
from kerchive.display import printable
from kerchive.errors import KerchiveError, NotFoundError, UsageError
from kerchive.reports import Saved, metric_names
from kerchive.runs import comparison, directory
from kerchive.runs.catalogue import Catalogue


def arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the argument and the options that name a run and its metric."""
    for add in (
        options.common,
        click.option(
            "--filename", help="The template of its names, if the folder has several runs."
        ),
        click.option("--mode", type=click.Choice(["min", "max"]), help="Which way is better."),
        click.option("--monitor", metavar="METRIC", help="What says which is best."),
        click.argument("url", metavar="RUN"),
    ):
        command = add(command)
    return command


def find(
    url: str, filename: str | None, storage: options.Storage, *, abandoned: bool = False
) -> tuple[Catalogue, list[Saved]]:
    """The run in a folder and its checkpoints, of which it has at least one."""
    folder = locations.Folder(url, storage)
    if filename is None and (found := directory.discover(folder)) is not None:
        filename = found.template.text
    if filename is not None:
        run = Catalogue(url, keep=None, filename=filename, storage_options=folder.options)
        if checkpoints := run.list(abandoned=abandoned):
            return run, checkpoints
    raise NotFoundError(f"There is no checkpoint in {folder.name}. Give the folder of a run.")


def find_all(
    url: str, filename: str | None, storage: options.Storage
) -> dict[str, tuple[Catalogue, list[Saved]]]:
    """The run in a folder, under the name "", and those below it, by their relative paths."""

    def leave_out(name: str, error: KerchiveError) -> None:
        output.complain("warning", f"Left out {name}: {error}")

    found = {}
    for name, run in comparison.find(locations.Folder(url, storage), filename, leave_out).items():
        try:
            found[name] = find(run.folder.url, run.template.text, storage)
        except NotFoundError:
            continue
        except KerchiveError as error:
            if not name:
                raise
            leave_out(name, error)
    return found or {"": find(url, filename, storage)}


def require_metric(monitor: str | None, names: list[str]) -> None:
    if monitor is not None and monitor not in names:
        has = printable(", ".join(names), 400) or "none"
        raise UsageError(f"No checkpoint has the metric {printable(monitor)}. They have: {has}.")


def criterion(checkpoints: list[Saved], monitor: str | None) -> str | None:
    """The metric by which to rank checkpoints."""
    names = metric_names(checkpoints)
    own = (checkpoints[-1].best_by or (None,))[0]
    require_metric(monitor, names)
    return monitor or next((n for n in (own, "val_loss", "loss", *names) if n in names), None)


def as_data(saved: Saved) -> dict[str, Any]:
    """A checkpoint, for `--json`."""
    facts = {key: getattr(saved, key) for key in ("name", "step", "epoch", "nbytes", "metrics")}
    return (
        facts | {"time": saved.time.isoformat()} | ({"bases": saved.bases} if saved.bases else {})
    )
