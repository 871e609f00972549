"""`kerchive inspect`."""

import collections
import contextlib
import math
import reprlib
from collections.abc import Iterator
from typing import Any

import click

import kerchive
from kerchive.cli import options, output
from kerchive.cli.output import Cell, Exit
from kerchive.display import counted, printable, size
from kerchive.errors import FormatError
from kerchive.formats.keras.stored import ARCHITECTURE_JSON
from kerchive.formats.statistics import TensorStats
from kerchive.snapshot import paths
from kerchive.snapshot.summary import LayerSummary
from kerchive.stores import progress_bar

_STOCK = {"model": "opens the whole model", "weights": "opens the weights alone"}


@click.command()
@click.argument("source")
@click.option("--stats", is_flag=True, help="Read every tensor: ranges, NaN and infinity.")
@click.option("--all", "everything", is_flag=True, help="List the training state's tensors too.")
@click.option("--weights", metavar="FILE", help="The weights, for a source that is a model's JSON.")
@options.common
def inspect(
    source: str,
    stats: bool,
    everything: bool,
    weights: str | None,
    as_json: bool,
    storage: options.Storage,
) -> None:
    """Show what a file, or a run's latest checkpoint, holds.

    With --stats, the exit code is 1 if a value is NaN or infinite.

    \b
    Examples:
      kerchive inspect model.h5
      kerchive inspect --stats s3://bucket/run
      kerchive inspect model.json --weights weights.h5
      kerchive inspect --json model.keras
    """
    with _open(source, weights, storage) as archive:
        facts, found = _facts(archive), _stats(archive) if stats else {}
        if as_json:
            output.as_json(facts | {"tensors": _tensors(archive, found)})
        else:
            output.table(("", ""), _summary(facts), "| ")
            output.line()
            _LayerTree(archive, found).show(facts["layers"], everything=everything)
    faulty = {path: s for path, s in found.items() if s.nan or s.infinite}
    if stats and not as_json:
        output.line()
        rows = [((path, "red"), f"{s.nan:,}", f"{s.infinite:,}") for path, s in faulty.items()]
        if rows:
            output.table(("Not finite", "NaN", "Infinite"), rows, " >>")
        else:
            output.line("No value is NaN or infinite.")
    raise click.exceptions.Exit(Exit.CHECK_FAILED if faulty else Exit.DONE)


def _open(source: str, weights: str | None, storage: options.Storage) -> kerchive.Archive:
    if weights is None:
        return kerchive.open(source, storage_options=storage)
    from kerchive.distributed import ALONE
    from kerchive.formats.keras.file import joined
    from kerchive.runs import sources

    with contextlib.ExitStack() as opened:
        files = []
        for url, own in zip(
            (source, weights), sources.options_for_each(storage, source, weights), strict=True
        ):
            files.append(sources.use(ALONE, sources.find(ALONE, url, own), lambda file: file))
            opened.callback(files[-1].close)
        return kerchive.Archive(joined(*files))


def _stats(archive: kerchive.Archive) -> dict[str, TensorStats]:
    found, infos = {}, archive.tensor_info
    total = sum(info.nbytes for info in infos.values())
    with progress_bar.bar(f"Reading {archive.name}", total) as advance:
        for path, info in infos.items():
            found[path] = archive.stats(path)
            advance(info.nbytes)
    return found


def _tensors(archive: kerchive.Archive, stats: dict[str, TensorStats]) -> dict[str, Any]:
    return {
        path: {"dtype": info.dtype, "shape": info.shape, "nbytes": info.nbytes}
        | (vars(stats[path]) if stats else {})
        for path, info in archive.tensor_info.items()
    }


def _iterations(archive: kerchive.Archive, optimizer: str) -> int | None:
    """The number of steps that an optimizer has taken, if the file says."""
    for path, info in archive.tensor_info.items():
        is_counter = path.rpartition("/")[2] in ("iterations", "iteration", "iter")
        is_counter = is_counter or path == f"{optimizer}/vars/0"
        if is_counter and paths.is_within(path, optimizer) and math.prod(info.shape) == 1:
            value = archive.tensors[path].item()
            return int(value) if isinstance(value, int | float) and math.isfinite(value) else None
    return None


def _facts(archive: kerchive.Archive) -> dict[str, Any]:
    """All that is shown of a file but its tensors, as `--json` gives it."""
    try:
        needs: Any = vars(archive.needs_trust)
    except FormatError as error:
        needs = {"reasons": {"its config": f"cannot be understood: {error}"}}
    return {
        "source": archive.name,
        "format": archive.format,
        "format_version": archive.format_version,
        "nbytes": archive.nbytes,
        "writer": archive.writer,
        "has_architecture": archive.has_architecture,
        "optimizers": {
            path: {"class": cls, "iterations": _iterations(archive, path)}
            for path, cls in archive.optimizers.items()
        },
        "step": archive.step,
        "metrics": archive.metrics,
        "metadata": archive.metadata,
        "needs_trust": needs,
        "stock_view": archive.stock_view,
        "layers": archive.layers,
    }


def _written_by(facts: dict[str, Any]) -> str:
    writer, parts = facts["writer"], []
    if writer.kerchive:
        parts.append(f"kerchive {writer.kerchive}")
    if writer.keras:
        parts.append(f"Keras {writer.keras}" + (f" on {writer.backend}" if writer.backend else ""))
    if writer.python:
        parts.append(f"Python {writer.python}")
    return ", ".join(parts) or "a Keras that did not say"


def _stock(facts: dict[str, Any]) -> str:
    opens = _STOCK.get(facts["stock_view"], "cannot open it")
    if facts["stock_view"] and facts["writer"].framework == "keras2":
        return f"the Keras that wrote it {opens}, and Keras 3 may not"
    return opens


def _summary(facts: dict[str, Any]) -> Iterator[tuple[Cell, Cell]]:
    """The rows of the table at the top."""
    version = f" (version {facts['format_version']})" if facts["format_version"] else ""
    names_its_writer = facts["format_version"] or facts["stock_view"]
    rows: dict[str, list[Cell]] = {
        "File": [facts["source"]],
        "Format": [f"{facts['format']}{version}, {size(facts['nbytes'])}"],
        "Written by": [_written_by(facts) if names_its_writer else "not recorded"],
        "Optimizer": [
            found["class"]
            + ("" if path == paths.OPTIMIZER else f" at {path}")
            + ("" if found["iterations"] is None else f", after {found['iterations']:,} steps")
            for path, found in facts["optimizers"].items()
        ]
        or ["none"],
        "Step": [] if facts["step"] is None else [f"{facts['step']:,}"],
        "Metrics": [f"{name} {value:.6g}" for name, value in facts["metrics"].items()],
        "Metadata": _metadata(facts["metadata"]),
        "Needs trust": [
            (f"{printable(name)} {why}", "yellow")
            for name, why in facts["needs_trust"]["reasons"].items()
        ]
        or ["nothing"],
        "Loading": _loading(facts),
        "Stock Keras": [_stock(facts)],
    }
    for title, cells in rows.items():
        for number, cell in enumerate(cells):
            yield (title if number == 0 else "", "bold"), cell


def _loading(facts: dict[str, Any]) -> list[Cell]:
    if facts["format"] == ARCHITECTURE_JSON:
        return ["no weights: give their file as weights=, or with --weights"]
    return [] if facts["has_architecture"] else ["no architecture: use restore()"]


def _metadata(metadata: Any) -> list[Cell]:
    def spelled(value: Any) -> str:
        return printable(value, 400) if isinstance(value, str) else reprlib.repr(value)

    if not isinstance(metadata, dict):
        return [spelled(metadata)]
    return [f"{spelled(key)}: {spelled(value)}" for key, value in metadata.items()]


class _LayerTree:
    """Prints the layers, indented, each with its tensors."""

    def __init__(self, archive: kerchive.Archive, stats: dict[str, TensorStats]) -> None:
        self._infos, self._stats = archive.tensor_info, stats

    def _tensor(self, label: str, path: str) -> list[Cell]:
        info, found = self._infos[path], self._stats.get(path)
        row: list[Cell] = [label, f"{info.dtype} {info.shape}", size(info.nbytes)]
        if found is not None and found.minimum is not None:
            row.append(f"{found.minimum:.3g} to {found.maximum:.3g}")
        return row

    def _total(self, tensors: list[str]) -> str:
        return size(sum(self._infos[path].nbytes for path in tensors)) if tensors else ""

    def _layers(self, layers: list[LayerSummary]) -> Iterator[list[Cell]]:
        known, children = {layer.path for layer in layers}, collections.defaultdict(list)
        within: dict[str, list[str]] = collections.defaultdict(list)
        for layer in layers:
            above = [*(step for step in paths.lineage(layer.path) if step in known), ""]
            children[above[1] if layer.path else None].append(layer)
            for step in above:
                within[step] += layer.tensors
        pending = [(layer, "", "") for layer in reversed(children[None] or children[""])]
        while pending:
            layer, parent, indent = pending.pop()
            name = layer.path.removeprefix(parent).lstrip("/")
            name = printable(layer.name or "model" if paths.is_unnamed(name) or not name else name)
            is_frozen = not layer.trainable and within[layer.path]
            kind = f"{layer.cls}, frozen" if is_frozen else layer.cls
            yield [(indent + name, "bold"), (kind, "cyan"), self._total(within[layer.path])]
            for path in layer.tensors:
                is_below = paths.is_within(path, layer.path)
                short = path[len(layer.path) :] if is_below else "/".join(path.split("/")[-2:])
                yield self._tensor(f"{indent}  {short.lstrip('/')}", path)
            pending += ((x, layer.path, f"{indent}  ") for x in reversed(children[layer.path]))

    def show(self, layers: list[LayerSummary], *, everything: bool) -> None:
        rows, weights = list(self._layers(layers)), [p for x in layers for p in x.tensors]
        shown, groups = set(weights), collections.defaultdict(list)
        for path in self._infos:
            if path not in shown:
                groups[path.partition("/")[0]].append(path)
        for group, tensors in groups.items():
            if everything or not layers:
                rows += (self._tensor(path, path) for path in tensors)
            else:
                rows.append(
                    [(group, "bold"), counted(len(tensors), "tensor"), self._total(tensors)]
                )
        header = ["Name", "Type", "Size", "Range"] if self._stats else ["Name", "Type", "Size"]
        output.table(header, rows, "  >>"[: len(header)])
        values = sum(math.prod(self._infos[path].shape) for path in weights)
        in_layers = f", with {values:,} values in the layers" if layers else ""
        output.line(f"{counted(len(self._infos), 'tensor')}{in_layers}.")
