"""`kerchive convert`."""

import contextlib
import importlib.util
import os
import sys

import click

from kerchive import locations, registry
from kerchive.cli import options, output, runs
from kerchive.errors import UsageError
from kerchive.locations import options_for_each
from kerchive.runs.direction import Mode
from kerchive.snapshot import rounding

_FORMATS = [format.name for format in registry.FORMATS]


def _prepare_for_keras(*, trusts_modules: bool) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Keras's own default is TensorFlow, installed or not.
    installed = list(filter(importlib.util.find_spec, ("tensorflow", "jax", "torch")))
    if installed and installed[0] != "tensorflow":
        os.environ.setdefault("KERAS_BACKEND", installed[0])
    if trusts_modules:
        sys.path.append(os.getcwd())


def _best_of(
    url: str, monitor: str | None, mode: Mode | None, storage: locations.StorageOptions
) -> str:
    """The URL of the checkpoint that `ls` marks as a run's best."""
    run, checkpoints = runs.find(url, None, dict(storage) if storage else None)
    metric = runs.criterion(checkpoints, monitor)
    if metric is None or (best := run.best(metric, mode)) is None:
        raise UsageError(f"No checkpoint in {run.folder.name} has a metric to be the best by.")
    return best.url


@click.command()
@click.argument("source")
@click.argument("target")
@click.option(
    "--format",
    metavar="NAME",
    help=f"{', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}. By default, by the target's name.",
)
@click.option("--best", is_flag=True, help="Take a run's best checkpoint, and not its latest.")
@click.option("--monitor", metavar="METRIC", help="With --best, what says which that is.")
@click.option("--mode", type=click.Choice(["min", "max"]), help="With --best, which way is better.")
@click.option("--dtype", type=click.Choice(rounding.DTYPES), help="Round wider weights to this.")
@options.base
@click.option("--deploy", is_flag=True, help="Drop the optimizer and all other training state.")
@click.option("--no-metadata", is_flag=True, help="Drop what was saved as metadata=.")
@click.option(
    "--trust",
    "--trusted",
    "trusted",
    multiple=True,
    metavar="MODULE",
    help="Let the file import from this module. Repeat it for more.",
)
@click.option("--run-code", is_flag=True, help="Let the file run the code that it stores.")
@click.option("--into", type=click.Choice(["keras3", "tf_keras"]), help="The Keras to build with.")
@click.option("--model", metavar="FILE", help="The architecture, for a source of weights alone.")
@click.option("--weights", metavar="FILE", help="The weights, for a source that is a model's JSON.")
@click.option("--overwrite", "--force", "-f", is_flag=True, help="Replace a target that exists.")
@options.common
def convert(
    source: str,
    target: str,
    format: str | None,
    best: bool,
    monitor: str | None,
    mode: Mode | None,
    dtype: str | None,
    base: str | None,
    deploy: bool,
    no_metadata: bool,
    trusted: tuple[str, ...],
    run_code: bool,
    into: str | None,
    model: str | None,
    weights: str | None,
    overwrite: bool,
    as_json: bool,
    storage: options.Storage,
) -> None:
    """Write a model in another format.

    The result is loaded again, and its outputs are compared with the source's, before it is
    published. The exit code is 1 if they differ. The source is never changed.

    \b
    Examples:
      kerchive convert old.h5 model.keras
      kerchive convert model.json model.h5 --weights weights.h5
      kerchive convert --best --deploy runs/a s3://bucket/model.h5
      kerchive convert --deploy --no-metadata model.h5 public.h5
      kerchive convert --dtype bfloat16 model.h5 half.h5
      kerchive convert --trust my_package model.h5 model.safetensors
      kerchive convert --format saved_model model.h5 serving/1
    """
    from kerchive.saving.export.comparison import UnfaithfulError
    from kerchive.tools import convert as conversion

    _prepare_for_keras(trusts_modules=bool(trusted))
    wanted = conversion.ConvertOptions(
        format,
        deploy,
        trusted,
        run_code,
        into,
        model,
        storage,
        weights,
        base,
        dtype,
        not no_metadata,
    )
    if best:
        source = _best_of(source, monitor, mode, options_for_each(storage, source, target)[0])
    elif monitor or mode:
        raise UsageError(f"{'--monitor' if monitor else '--mode'} goes with --best.")
    try:
        # What the frameworks print must not mix with the result.
        with contextlib.redirect_stdout(sys.stderr):
            report = conversion.convert(source, target, wanted, overwrite=overwrite)
    except UnfaithfulError as error:
        output.complain("error", error)
        raise click.exceptions.Exit(output.Exit.CHECK_FAILED) from None
    for note in report.notes:
        output.complain("warning", note)
    if as_json:
        output.as_json(report)
    else:
        output.line(str(report))
