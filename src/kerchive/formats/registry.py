"""The formats that can be written, and the names that stand for them."""

from kerchive.display import printable
from kerchive.errors import UsageError

ENDINGS = {"keras": ".keras", "weights": ".weights.h5", "safetensors": ".safetensors"}
FORMATS = ("kerchive", *ENDINGS, "saved_model")
_SPELLINGS = {"weights.h5": "weights", "weights_h5": "weights", "tf": "saved_model"}


def format_for(format: str | None, name: str) -> str:
    if format is None:
        return next((f for f, end in ENDINGS.items() if name.lower().endswith(end)), "kerchive")
    if (found := _SPELLINGS.get(format, format)) not in FORMATS:
        raise UsageError(
            f"format= takes one of {', '.join(FORMATS)}, but got {printable(format)!r}."
        )
    return found
