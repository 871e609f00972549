"""Which releases of Keras kerchive works with.

An older Keras is refused. With a newer one, `saving/self_test.py` takes a tiny model through a
snapshot and back before the first save. To follow a new release:

1. Put it here and into the group `pins` of `pyproject.toml`. Run `KERCHIVE_THOROUGH=1 make test`.
2. Mend what fails. Test for the attribute rather than the version, and check with
   `make test-versions LEG=` that earlier releases go on working.
3. Give the version that you replaced a dependency group, a session in `noxfile.py` and a place in
   the `Makefile`'s `VERSIONS`. Add new classes and functions to `legacy/config/keras_names.txt`.
4. For a new generation, implement each abstract class of `base/` in a package beside `keras3/`, and
   a `Loop` in `training/loops/`.

Where we use Keras's private names, and what happens if Keras changes them:

- The running `fit`'s variables and data feed, in `training/loops/`. The names that a loop class
  lists are probed when training starts, and `PublicLoop` takes over if one is missing. A write
  through `PrivateNames` that has no effect makes the resume "not exact". Other reads are unprobed.
- Attributes of layers, variables and optimizers. Each `required.py` lists them by class, each
  object that a walk meets is checked, and a missing name is an error.
- The global seed and an initializer's own (`seeds.py`), and how DDP packs its gradients
  (`reduction_order.py`). Starting weights are compared less closely, and a resume's first step is
  reported as different.
- A metric's `_direction` and `_fn` (`metrics.py`). Its names decide, and doubt is an error.
- The hooks (`hooks.py`) on variables' initialisers, on seeds and on serialising. The first save or
  load fails if a function is gone.
- Quicker equivalents of `Layer.__setattr__` and others during a load (`keras3/shortcuts.py`), and
  the helpers behind a classic `.h5` (each `stock.py`). Tests compare both with Keras's own. Without
  a helper, the stock view has no config, and the report says so.
- PyTorch's count of collectives (`kv_store.py`). Under the patch only the weights then tell two
  saves apart, and a call that one worker made alone is not passed over.
- The functions that `patch_keras` replaces (`patching.py`). Nothing probes these; the tests fail.
- `_create_slots`, which `introspection/assignments.py` counts among the methods that build.
"""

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
