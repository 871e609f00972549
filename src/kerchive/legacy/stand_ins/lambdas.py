"""The stand-ins for a Lambda's functions."""

from typing import Any

STAND_INS: tuple[Any, ...] = ()
