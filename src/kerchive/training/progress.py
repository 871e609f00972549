"""What a checkpoint of a `fit` holds beside the model and the callbacks."""

from dataclasses import dataclass, field
from typing import Any, Self

from kerchive.errors import FormatError
from kerchive.frameworks.training import Position

KEY = "kerchive.fit"


@dataclass
class Progress:
    position: Position
    random: dict[str, Any]
    callbacks: list[dict[str, Any]]
    # The `epochs` of its `fit`, and whether a callback had stopped that.
    epochs: int
    is_stopped: bool = False
    # Why the run cannot go on bit for bit, as far as was known when it was saved.
    reasons: list[str] = field(default_factory=list)
    # By index, the weights that the end of `fit` replaced, as with their average or their best.
    before_end: dict[int, Any] = field(default_factory=dict)

    def as_data(self) -> dict[str, Any]:
        return vars(self) | {"position": dict(vars(self.position))}

    @classmethod
    def from_data(cls, data: Any) -> Self:
        try:
            return cls(**data | {"position": Position(**data["position"])})
        except (TypeError, KeyError) as error:
            raise FormatError(f"Its training state has another form: {error}.") from error
