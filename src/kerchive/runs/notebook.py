"""What a notebook shows of a run, or of a folder of runs: a table and a picture."""

from kerchive import display
from kerchive.display import size
from kerchive.reports import Saved, metric_names
from kerchive.runs import comparison, history, picture
from kerchive.runs.history import Course


def as_html(folder: str, courses: list[Course]) -> str:
    """A run's checkpoints, or the ranking of the runs that a folder has."""
    courses = history.on_one_axis(courses)
    metric = comparison.common_metric(courses)
    if [course.name for course in courses] in ([], [folder]):
        table = _checkpoints(folder, courses[0].checkpoints if courses else [])
    else:
        table = _ranking(folder, courses, metric)
    return table + picture.as_html(courses, metric)


def _checkpoints(folder: str, found: list[Saved]) -> str:
    names = metric_names(found)
    rows = (
        (s.step, f"{s.time:%Y-%m-%d %H:%M} UTC", size(s.nbytes), *(_shown(s, n) for n in names))
        for s in sorted(found, key=lambda saved: -saved.step)
    )
    header = "Step", "Saved", "Size", *names
    return display.html_table(f"{folder}: {len(found)} checkpoints", header, rows)


def _shown(saved: Saved, metric: str) -> str:
    return f"{saved.metrics[metric]:.4g}" if metric in saved.metrics else ""


def _ranking(folder: str, courses: list[Course], metric: str | None) -> str:
    rows = []
    for run in comparison.ranking(courses, metric, comparison.common_mode(courses, metric)):
        kept, peak = run.course.checkpoints, run.peak
        values = [f"{point.value:.4g}" if point else "" for point in (run.latest, peak)]
        where = f"{peak.x:g}{'' if run.is_peak_kept else ', not kept'}" if peak else ""
        rows.append((run.course.name, kept[-1].step, len(kept), *values, where))
    header = "Run", "Step", "Kept", metric or "", "Best", courses[0].unit.title()
    return display.html_table(f"{folder}: {len(courses)} runs", header, rows)
