"""Whether a metric is better when low or when high.

The user's `mode=` decides, or else the live metric, or else its name. A checkpoint records what
the first two said, so that a reader without Keras agrees.
"""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from kerchive.display import printable
from kerchive.errors import UsageError
from kerchive.reports import Saved

if TYPE_CHECKING:
    from kerchive.frameworks.metrics import LiveMetric, LiveMetrics

Direction = Literal["min", "max"]
Mode = Literal["auto", "min", "max"]

_LOWER = """
    loss losses logloss err error errors crossentropy bce cce nll hinge perplexity ppl divergence
    kld logcosh poisson mae mse rmse mape smape mase msle rmsle wer cer brier fid crps
    distance dist cost penalty
"""
_HIGHER = """
    acc accuracy auc auroc auprc aucpr prauc rocauc precision recall sensitivity specificity f1
    fbeta fscore iou miou dice jaccard r2 score reward rewards similarity correlation
"""
_WORDS: dict[str, Direction] = {
    **dict.fromkeys(_LOWER.split(), "min"),
    **dict.fromkeys(_HIGHER.split(), "max"),
}
# These may follow the word that counts, as in `f1_macro`, `recall_at_5` and `error_rate`.
_QUALIFIERS = """
    at k top macro micro weighted mean avg average total sum rate coef coeff coefficient index pr
    roc epoch batch train val test metric fn value
"""
# These may turn a metric around, as in `neg_loss` and `accuracy_drop`.
_REVERSING = "neg negative negated minus inv inverse drop gap gain reduction delta diff"


def check(monitor: str, mode: str) -> None:
    """Refuse a `monitor=` or a `mode=` of the wrong kind."""
    if mode not in ("auto", "min", "max"):
        raise UsageError(f'mode= takes "min", "max" or "auto", but got {mode!r}.')
    if not isinstance(monitor, str):
        raise UsageError(f"monitor= takes the name of a metric, but got {monitor!r}.")


def sign(direction: Direction) -> int:
    """1 if lower is better, and -1 if higher is."""
    return 1 if direction == "min" else -1


def of_live(monitor: str, mode: Mode, metrics: "LiveMetrics") -> Direction:
    """The direction of a metric of a model that is at hand. It raises where there is doubt."""
    if mode != "auto":
        return mode
    is_live = bool(metrics.logged_as(monitor))
    return _required(monitor, asked(monitor, metrics) if is_live else by_name(monitor))


def of_saved(monitor: str, mode: Mode, checkpoints: Iterable[Saved]) -> Direction:
    """The direction of a metric of these checkpoints. It raises where there is doubt."""
    if mode != "auto":
        return mode
    return _required(monitor, recorded(monitor, checkpoints) or by_name(monitor))


def _required(monitor: str, direction: Direction | None) -> Direction:
    if direction is None:
        raise UsageError(
            f"Is {printable(monitor)!r} better when low or when high? "
            'Pass mode="min" or mode="max", which is --mode on the command line.'
        )
    return direction


def recorded(monitor: str, checkpoints: Iterable[Saved]) -> Direction | None:
    """What the newest checkpoint that says anything of a metric's direction says."""
    for saved in sorted(checkpoints, key=lambda saved: saved.time, reverse=True):
        if saved.best_by is not None and saved.best_by[0] == monitor and saved.best_by[1] != "auto":
            return saved.best_by[1]
        if monitor in saved.directions:
            return saved.directions[monitor]
    return None


def asked(name: str, metrics: "LiveMetrics") -> Direction | None:
    """The direction of the live metrics that may be logged under a name, if they agree."""
    return _agreed(map(_of_metric, metrics.logged_as(name)))


def _of_metric(metric: "LiveMetric") -> Direction | None:
    # In a name that is known to be the metric's own, any word counts, as in `loss_box`.
    words = _words(metric.name)
    by_any_word = _agreed(_WORDS[word] for word in words if word in _WORDS)
    answers = (
        metric.direction,
        *map(by_name, metric.keras_names),
        by_name(metric.name),
        None if _may_be_reversed(words) else by_any_word,
    )
    return next(filter(None, answers), None)


def _agreed(answers: Iterable[Direction | None]) -> Direction | None:
    found = set(answers)
    return found.pop() if len(found) == 1 else None


def by_name(name: str) -> Direction | None:
    """The direction that a name's last word gives. Those before it may be an output's name."""
    words = _words(name)
    while words and words[-1] in _QUALIFIERS.split():
        words.pop()
    if not words or _may_be_reversed(words):
        return None
    if words[-1] == "score" and words[:-1] and _WORDS.get(words[-2]) == "min":
        return None  # Such as `brier_score`, or the score of an output that is called `error`.
    if words[-2:-1] == ["loss"] and _WORDS.get(words[-1]) == "max":
        return None  # Such as `loss_dice`, or the Dice score of an output that is called `loss`.
    return _WORDS.get(words[-1])


def _may_be_reversed(words: list[str]) -> bool:
    return any(word in _REVERSING.split() for word in words)


def _words(name: str) -> list[str]:
    """A name's words in lower case, without numbers, whether it is in snake case or CamelCase."""
    spaced = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
    # What Keras's snake case, and ours, make of these.
    joined = re.sub(r"(?<![a-z])(io_u|f_beta|log_cosh)", lambda m: m[0].replace("_", ""), spaced)
    words = re.findall(r"[a-z]+\d*", joined)
    return [word if word in _WORDS else word.rstrip("0123456789") for word in words]
