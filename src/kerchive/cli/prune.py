"""`kerchive prune`."""

import click

from kerchive.cli import options, output, runs
from kerchive.display import size
from kerchive.errors import UsageError
from kerchive.runs.direction import Mode
from kerchive.runs.keep import Keep


@click.command()
@click.option("--last", type=click.IntRange(1), metavar="N", help="Keep the newest N.")
@click.option("--best", type=click.IntRange(1), metavar="N", help="Keep the best N.")
@click.option("--every", type=click.IntRange(1), metavar="N", help="Keep one for each N steps.")
@click.option("--dry-run", "-n", is_flag=True, help="Say what would go, and remove nothing.")
@runs.arguments
def prune(
    url: str,
    last: int | None,
    best: int | None,
    every: int | None,
    dry_run: bool,
    monitor: str | None,
    mode: Mode | None,
    filename: str | None,
    as_json: bool,
    storage: options.Storage,
) -> None:
    """Remove the checkpoints that a rule does not keep.

    It keeps the union of the rules, and the latest. It first checks that those are whole, and never
    touches a damaged file or one that is not the run's.

    \b
    Examples:
      kerchive prune runs/a --last 3 --dry-run
      kerchive prune s3://bucket/run --best 1 --every 10000
    """
    if not (last or best or every):
        raise UsageError("Say what to keep: --last, --best or --every.")
    run, checkpoints = runs.find(url, filename, storage, abandoned=True)
    metric = runs.criterion(checkpoints, monitor) or "val_loss"
    removed = run.prune(Keep(last, best, every, metric, mode or "auto"), dry_run=dry_run)
    kept = [saved for saved in checkpoints if saved not in removed]
    if as_json:
        listed = {
            "removed": list(map(runs.as_data, removed)),
            "kept": list(map(runs.as_data, kept)),
        }
        output.as_json({"run": run.folder.name, "dry_run": dry_run, **listed})
        return
    verb = "Would remove" if dry_run else "Removed"
    for saved in removed:
        output.line(f"{verb} {saved.name}")
    freed = size(sum(saved.nbytes for saved in removed))
    output.line(f"{verb} {len(removed)} of {len(checkpoints)} checkpoints ({freed}).")
