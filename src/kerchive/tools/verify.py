"""`verify`, which needs no ML framework and runs nothing from the file."""

import contextlib
from collections.abc import Mapping
from typing import Any

from kerchive.formats.base import ModelFile
from kerchive.loading import sources
from kerchive.locations import PathOrFile
from kerchive.reports import VerifyReport
from kerchive.runs.directory import RunDirectory


def verify(
    source: PathOrFile,
    *,
    base: "PathOrFile | None" = None,
    storage_options: Mapping[str, Any] | None = None,
) -> VerifyReport:
    """Check every checksum in a file or a run. `CorruptError` names all that is damaged.

    That includes the tensors that it takes from a base. `base` is as for `load`.

    Examples:
        >>> report = kerchive.save(model, "model.h5")
        >>> kerchive.verify("model.h5").tensors == report.tensors
        True
    """
    reports: list[VerifyReport] = []

    def check(file: ModelFile) -> None:
        with contextlib.closing(file):
            file.verify()
            count = len(file.manifest.tensors)
            reports.append(VerifyReport(file.name, count, file.size, unchecked=file.unchecked))

    found = sources.find_with_base(source, base, storage_options)
    sources.use_each(found, check)
    if not isinstance(found, RunDirectory):
        return reports[0]
    return VerifyReport(
        found.folder.name,
        tensors=sum(report.tensors for report in reports),
        nbytes=sum(report.nbytes for report in reports),
        files=len(reports),
    )
