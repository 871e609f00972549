"""Draw the curves of runs with matplotlib, which is imported only here and only when needed."""

import base64
import html
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kerchive.display import printable
from kerchive.errors import KerchiveError
from kerchive.reports import Saved
from kerchive.runs.history import Course

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
_MOST_PANELS = 6
# Up to so many values, each gets a dot, so that a short curve is seen.
_FEW_POINTS = 40
_KEPT = {"marker": "o", "linestyle": "", "markersize": 7, "markerfacecolor": "none"}
_BEST = {"marker": "*", "linestyle": "", "markersize": 14, "markeredgecolor": "black", "zorder": 3}
# Names stay text, whatever they hold and whatever the user's own settings are.
_SETTINGS = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
}


class Best(NamedTuple):
    """The best checkpoint of each run, by the run's name, and the metric that ranks them."""

    metric: str | None
    checkpoints: Mapping[str, Saved]


def draw(courses: Sequence[Course], metric: str, best: Best, format: str) -> bytes:
    """A picture with a panel for each metric, `metric` first."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError as error:
        raise KerchiveError(
            "A plot needs matplotlib. Install it with: pip install 'kerchive[plot]'"
        ) from error
    names = list(dict.fromkeys([metric, *(name for course in courses for name in course.curves)]))
    panels: dict[str, list[str]] = {}
    for name in names:
        # One run's training and validation share a panel. Several runs need the colours.
        panels.setdefault(name if courses[1:] else name.removeprefix("val_"), []).append(name)
    shown = list(panels.items())[:_MOST_PANELS]
    columns = min(len(shown), 2)
    rows = math.ceil(len(shown) / columns)
    with matplotlib.rc_context(_SETTINGS):
        figure = Figure(figsize=(2 + 4.5 * columns, 0.6 + 3.2 * rows), layout="constrained")
        for number, (title, metrics) in enumerate(shown, 1):
            axes = figure.add_subplot(rows, columns, number)
            _panel(axes, courses, sorted(metrics, key=len), best, has_legend=number == 1)
            axes.set(title=printable(title, 60), xlabel=courses[0].unit)
        title = f"{len(courses)} runs" if courses[1:] else printable(courses[0].name, 70)
        more = len(panels) - len(shown)
        figure.suptitle(title + (f" ({more} more metrics are not drawn)" if more else ""))
        content = io.BytesIO()
        figure.savefig(content, format=format, dpi=100)
    return content.getvalue()


def _panel(
    axes: Any,
    courses: Sequence[Course],
    metrics: list[str],
    best: Best,
    *,
    has_legend: bool,
) -> None:
    lines, labels = [], []
    pairs = [(course, metric) for course in courses for metric in metrics]
    for number, (course, metric) in enumerate(pairs):
        points, colour = course.curves.get(metric, []), f"C{number % 10}"
        lines += axes.plot(
            [point.x for point in points],
            [point.value for point in points],
            color=colour,
            linestyle=("-", "--", ":", "-.")[number // 10 % 4],
            marker="." if len(points) <= _FEW_POINTS else "",
        )
        faulty = [point.x for point in points if not math.isfinite(point.value)]
        label = printable(course.name if courses[1:] else metric, 40)
        labels.append(f"{label} (not finite at {faulty[0]:g})" if faulty else label)
        for saved in course.checkpoints:
            style = _BEST if saved is best.checkpoints.get(course.name) else _KEPT
            if math.isfinite(value := saved.metrics.get(metric, math.nan)):
                axes.plot(course.x(saved), value, color=colour, **style)
            else:
                # It has no value to be drawn at, so it goes on the axis.
                on_axis = {"transform": axes.get_xaxis_transform(), "clip_on": False}
                axes.plot(course.x(saved), 0, color=colour, **on_axis, **style)
    if has_legend:
        key = {"kept checkpoint": _KEPT}
        if best.checkpoints:
            key[f"best of them by {printable(best.metric, 30)}"] = _BEST
        for label, style in key.items():
            lines += axes.plot([], [], color="grey", **style)
            labels.append(label)
    if not courses[1:]:
        axes.legend(lines, labels, fontsize="small")
    elif has_legend:
        axes.figure.legend(lines, labels, fontsize="small", loc="outside right upper")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)


def as_html(courses: Sequence[Course], metric: str | None) -> str:
    """A picture for a notebook. Empty if there is no metric, and advice if no matplotlib."""
    if metric is None:
        return ""
    best = {course.name: saved for course in courses if (saved := course.best(metric))}
    try:
        png = draw(courses, metric, Best(metric, best), "png")
    except (KerchiveError, ValueError, OverflowError) as error:
        return f"<p>{html.escape(printable(error))}</p>"
    data = base64.b64encode(png).decode()
    return f'<img alt="The metrics of the run" src="data:image/png;base64,{data}">'
