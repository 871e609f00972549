"""Consent through environment variables, for loaders that take no arguments of the caller's.

Those are MLflow's pyfunc and Spark's `load`. What they load could grant itself any other consent.
"""

import contextlib
import os
from collections.abc import Iterator

from kerchive.architecture.trust import Consent
from kerchive.errors import TrustError

TRUSTED_VARIABLE, RUN_CODE_VARIABLE = "KERCHIVE_TRUSTED", "KERCHIVE_RUN_CODE"


@contextlib.contextmanager
def from_environment() -> Iterator[Consent]:
    """The consent that the variables give. A `TrustError` in the block says how to set them."""
    trusted = os.environ.get(TRUSTED_VARIABLE, "").replace(",", " ").split()
    run_code = os.environ.get(RUN_CODE_VARIABLE, "").lower() in ("1", "true")
    try:
        yield Consent({}, tuple(trusted), run_code)
    except TrustError as error:
        advice = f"Here, set the environment variable {RUN_CODE_VARIABLE}=1 to allow all of that"
        if error.trusted and not error.run_code:
            advice += f", or {TRUSTED_VARIABLE} to those modules, with commas between them"
        raise TrustError(f"{error}\n{advice}.", error.trusted, error.run_code) from None
