"""`kerchive inspect`."""

import contextlib
import math
import re
import reprlib
from collections.abc import Iterator
from typing import Any

import click

import kerchive
from kerchive.cli import contents, options, output
from kerchive.cli.model_tree import ModelTree
from kerchive.cli.output import Cell, Exit
from kerchive.display import printable, size
from kerchive.distributed import ALONE
from kerchive.errors import FormatError
from kerchive.formats.base import ModelFile
from kerchive.formats.statistics import TensorStats
from kerchive.legacy.readers import stock_needs
from kerchive.legacy.readers.file import joined
from kerchive.legacy.readers.stored import ARCHITECTURE_JSON
from kerchive.loading import sources
from kerchive.locations import options_for_each
from kerchive.snapshot import paths
from kerchive.stores import progress_bar
from kerchive.tools import contents as file_contents
from kerchive.tools import signature
from kerchive.tools.outline import Outline, is_statistic, require_matches

_MOST_PORTS = 8
_STOCK = {"model": "opens the whole model", "weights": "opens the weights alone"}


@click.command()
@click.argument("source")
@click.option("--stats", is_flag=True, help="Read every tensor: ranges, NaN and infinity.")
@click.option("--all", "everything", is_flag=True, help="List every tensor, and fold nothing.")
@click.option("--source", "with_source", is_flag=True, help="Print the stored code, and run none.")
@options.opening_up
@click.option("--weights", metavar="FILE", help="The weights, for a source that is a model's JSON.")
@options.base
@options.common
def inspect(
    source: str,
    stats: bool,
    everything: bool,
    with_source: bool,
    only: tuple[str, ...],
    depth: int | None,
    weights: str | None,
    base: str | None,
    as_json: bool,
    storage: options.Storage,
) -> None:
    """Show what a file, or a run's latest checkpoint, holds.

    It also lists the texts, arrays and code that the file holds beyond its weights.
    A large model is folded to suit a screen.
    With --stats, the exit code is 1 if a value is NaN or infinite.

    \b
    Examples:
      kerchive inspect model.h5
      kerchive inspect model.h5 --depth 2
      kerchive inspect model.h5 --only 'conv5_*'
      kerchive inspect --source model.h5
      kerchive inspect --stats s3://bucket/run
      kerchive inspect model.json --weights weights.h5
      kerchive inspect --json model.keras
    """
    with contextlib.ExitStack() as opened:
        file = _open(opened, source, weights, base, storage)
        archive = kerchive.Archive(file, closes=False)
        outline = Outline(file)
        require_matches(only, outline)
        chosen = outline.matching(only, [*outline.layers, *outline.tensors]) if only else None
        tensors = [path for path in outline.tensors if chosen is None or path in chosen]
        facts, found = _facts(archive, file), _stats(archive, tensors) if stats else {}
        items = file_contents.of(file)
        if as_json:
            facts["contents"] = contents.as_json(items, with_source=with_source)
            layers = [x for x in outline.layers.values() if chosen is None or x.path in chosen]
            output.as_json(facts | {"layers": layers, "tensors": _tensors(outline, tensors, found)})
        else:
            output.table(("", ""), _summary(facts, _model(file, outline)), "| ")
            output.line()
            if not only:
                contents.show(items, whole=everything)
            ModelTree(outline, found, chosen).show(
                depth,
                whole=everything or stats or bool(only),
                with_state=everything or outline.names_state(only),
            )
            if with_source:
                contents.show_source(items)
    faulty = {path: s for path, s in found.items() if s.nan or s.infinite}
    if stats and not as_json:
        output.line()
        rows = [
            ((outline.name_of(path), "red"), f"{s.nan:,}", f"{s.infinite:,}")
            for path, s in faulty.items()
        ]
        if rows:
            output.table(("Not finite", "NaN", "Infinite"), rows, " >>")
        else:
            output.line(f"No value is NaN or infinite{' in what --only matches' * bool(only)}.")
    raise click.exceptions.Exit(Exit.CHECK_FAILED if faulty else Exit.DONE)


def _open(
    opened: contextlib.ExitStack,
    source: str,
    weights: str | None,
    base: str | None,
    storage: options.Storage,
) -> ModelFile:
    def hold(file: ModelFile) -> ModelFile:
        return opened.enter_context(contextlib.closing(file))

    if weights is None:
        return sources.use(ALONE, sources.find_with_base(source, base, storage), hold)
    each = zip((source, weights), options_for_each(storage, source, weights), strict=True)
    return joined(*(hold(sources.open_file(url, own)) for url, own in each))


def _stats(archive: kerchive.Archive, tensors: list[str]) -> dict[str, TensorStats]:
    found, infos = {}, archive.tensor_info
    total = sum(infos[path].nbytes for path in tensors)
    with progress_bar.bar(f"Reading {archive.name}", total) as advance:
        for path in tensors:
            found[path] = archive.stats(path)
            advance(infos[path].nbytes)
    return found


def _tensors(outline: Outline, tensors: list[str], stats: dict[str, TensorStats]) -> dict[str, Any]:
    infos = {path: outline.tensors[path] for path in tensors}
    return {
        path: {"dtype": info.dtype, "shape": info.shape, "nbytes": info.nbytes}
        | (vars(stats[path]) if stats else {})
        for path, info in infos.items()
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


def _facts(archive: kerchive.Archive, file: ModelFile) -> dict[str, Any]:
    """All that is shown of a file but its layers and tensors, as `--json` gives it."""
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
        "stock_needs": _stock_needs(file),
        "has_edited_view": file.has_edited_view(),
    } | ({"bases": bases} if (bases := _bases(archive)) else {})


def _bases(archive: kerchive.Archive) -> dict[str, dict[str, int]]:
    """How many tensors and bytes the file has in each of its bases."""
    infos = archive.tensor_info
    found: dict[str, dict[str, int]] = {}
    for path, name in archive.references.items():
        counts = found.setdefault(name, {"tensors": 0, "nbytes": 0})
        counts["tensors"] += 1
        counts["nbytes"] += infos[path].nbytes
    return found


def _written_by(facts: dict[str, Any]) -> str:
    writer, parts = facts["writer"], []
    if writer.kerchive:
        parts.append(f"kerchive {writer.kerchive}")
    if writer.keras:
        parts.append(f"Keras {writer.keras}" + (f" on {writer.backend}" if writer.backend else ""))
    if writer.python:
        parts.append(f"Python {writer.python}")
    return ", ".join(parts) or "a Keras that did not say"


def _stock_needs(file: ModelFile) -> list[str]:
    """What stock `load_model` must be given."""
    if file.stock_view() != "model":
        return []
    version = tuple(map(int, re.findall(r"\d{1,9}", file.manifest.writer.keras)[:2]))
    return stock_needs.arguments(file.stock_configs(), version)


def _stock(facts: dict[str, Any]) -> list[Cell]:
    opens = _STOCK.get(facts["stock_view"], "cannot open it")
    if facts["format"] == ARCHITECTURE_JSON:
        opens = "builds the model with model_from_json"
    elif facts["stock_needs"]:
        opens = "opens the model with help"
    if facts["stock_view"] and facts["writer"].framework == "keras2":
        opens = f"the Keras that wrote it {opens}, and Keras 3 may not"
    if facts["has_edited_view"]:
        opens = "reads a part that has been edited, and may not get the model that was saved"
    return [opens, *(f"needs {argument}" for argument in facts["stock_needs"])]


def _ports(ports: list[signature.Port]) -> list[Cell]:
    rows: list[Cell] = [
        " ".join(filter(None, (f"{port.name}:" if port.name else "", port.dtype)))
        + (" shape not recorded" if port.shape is None else f" {port.shape}")
        for port in ports
    ]
    if len(rows) > _MOST_PORTS:
        rows[_MOST_PORTS - 1 :] = [f"and {len(rows) - _MOST_PORTS + 1:,} more"]
    return rows or ["not recorded"]


def _model(file: ModelFile, outline: Outline) -> dict[str, list[Cell]]:
    """The rows that say what the model takes and gives, and how much of it trains."""
    total, trainable = outline.count(outline.weights), outline.count(outline.trainable)
    counts: list[Cell] = [f"{total:,}: {trainable:,} trainable, {total - trainable:,} frozen"]
    if any(is_statistic(layer, path) for path, layer in outline.owners.items()):
        counts.append("(normalisation statistics count as frozen)")
    if not file.is_native:
        counts.append("(by the layers' flags, as this format has none for single weights)")
    if not outline.weights <= outline.owners.keys():
        counts = [f"{total:,}; the file does not say which are trainable"]
    inputs, outputs = map(_ports, signature.of(file)) if outline.layers else ([], [])
    return {"Inputs": inputs, "Outputs": outputs, "Parameters": counts if total else []}


def _summary(facts: dict[str, Any], model: dict[str, list[Cell]]) -> Iterator[tuple[Cell, Cell]]:
    """The rows of the table at the top."""
    version = f" (version {facts['format_version']})" if facts["format_version"] else ""
    names_its_writer = facts["format_version"] or facts["stock_view"]
    rows: dict[str, list[Cell]] = {
        "File": [facts["source"]],
        "Format": [f"{facts['format']}{version}, {size(facts['nbytes'])}"],
        "Needs base": [
            f"{printable(name) or 'unnamed'}: {held['tensors']:,} tensors, {size(held['nbytes'])}"
            for name, held in facts.get("bases", {}).items()
        ],
        "Written by": [_written_by(facts) if names_its_writer else "not recorded"],
        **model,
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
        "Stock Keras": _stock(facts),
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
