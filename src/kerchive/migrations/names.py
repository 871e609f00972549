"""The modules of kerchive that older files name, and that have moved since."""

import sys

from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import STAND_INS, Import, Symbol


def current_module(module: str, name: str = "") -> str:
    """The module to import a stored name from. A public name comes from `kerchive` itself."""
    is_ours = module.startswith("kerchive.") and module != STAND_INS
    if is_ours and name.partition(".")[0] in sys.modules["kerchive"].__all__:
        return "kerchive"
    return module.replace("kerchive.frameworks.keras3.stand_ins.", "kerchive.legacy.stand_ins.")


def rename_modules(manifest: Manifest) -> None:
    """Give each symbol and import the module that it has now."""
    for record in manifest.records():
        if isinstance(record, Symbol):
            record.module = current_module(record.module, record.name)
        elif isinstance(record, Import):
            record.module = current_module(record.module)
            submodules = [] if record.module == "kerchive" else record.submodules
            record.submodules = list(map(current_module, submodules))
