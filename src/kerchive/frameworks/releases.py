"""Which releases of Keras kerchive works with."""

import re

from kerchive.errors import UsageError

# For Keras 2 and for Keras 3.
_OLDEST = {2: (2, 15), 3: (3, 12)}
_NEWEST_TESTED = {2: (2, 22, 0), 3: (3, 16, 0)}


def numbers(version: str) -> tuple[int, ...]:
    """A version's first three numbers, such as (3, 16, 0)."""
    # A version may come from a file, and `int` refuses a very long number.
    return tuple(map(int, re.findall(r"\d{1,6}", version)[:3]))


def generation(version: str) -> int:
    """2 or 3: which adapters serve a release."""
    return 2 if numbers(version) < (3,) else 3


def is_untested(version: str) -> bool:
    """Whether a release is newer than those that the tests run on."""
    return numbers(version) > _NEWEST_TESTED[generation(version)]


def require_supported(package: str, version: str) -> None:
    """Refuse a release that is too old."""
    if numbers(version) < (oldest := _OLDEST[generation(version)]):
        wanted = ".".join(map(str, oldest))
        upgraded = "tensorflow" if (package, oldest[0]) == ("keras", 2) else package
        raise UsageError(
            f"{package} {version} is too old for kerchive, which needs {wanted} or later. "
            f"Upgrade it: pip install '{upgraded}>={wanted}'"
        )


def unsupported(package: str, version: str, what: str) -> UsageError:
    """The error for a Keras that does not work as kerchive expects. `what` is a sentence."""
    tested = ".".join(map(str, _NEWEST_TESTED[generation(version)]))
    return UsageError(
        f"kerchive does not work with this {package} {version}. {what} Upgrade kerchive, or "
        f"install a release that it was tested with: pip install {package}=={tested}"
    )
