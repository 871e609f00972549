"""The trust check for a config that stock Keras is about to build from.

kerchive's own load checks records, which hold only the parts of a config that it uses.
"""

import re
from collections.abc import Mapping
from typing import Any

from kerchive.architecture.trust import Consent
from kerchive.display import printable, table
from kerchive.errors import TrustError
from kerchive.frameworks import Framework
from kerchive.legacy.readers.stock_needs import dicts_in
from kerchive.snapshot.trust_requirements import RISKY_LAYERS

_STORED_CODE = ("__lambda__", "__torch__")
_OP_LAYERS = ("TFOpLambda", "SlicingOpLambda")
_AREAS = ("activations", "constraints", "initializers", "losses", "metrics", "regularizers")
# For modules that are not Keras's, where Keras has the names that are harmless in them.
_HOMES = {
    "builtins": [f"keras.{area}" for area in _AREAS],
    "tensorflow.python.ops.init_ops_v2": ["keras.initializers"],
}


def refusal(fw: Framework, consent: Consent, name: str, config: Any) -> TrustError | None:
    """The error for a config of which any part needs more consent. `name` is the file's."""
    needs = {}
    for part in dicts_in(config):
        if reason := _stored_code(part) or _risk(fw, part) or _import(fw, consent, part):
            needs[str(part.get("class_name") or part.get("name"))] = reason
    if not needs:
        return None
    return TrustError(f"{name} needs your consent.\n{table(needs)}", consent.trusted, True)


def _stored_code(part: Mapping[Any, Any]) -> str | None:
    # Keras 2 marks a Lambda's bytecode with a key such as "function_type".
    kinds = (value for key, value in part.items() if str(key).endswith("_type"))
    is_code = part.get("class_name") in _STORED_CODE or "lambda" in map(str, kinds)
    return "is code stored in the file" if is_code else None


def _risk(fw: Framework, part: Mapping[Any, Any]) -> str | None:
    """Why one of Keras's own layers does more than compute with this config, if it does."""
    name, config = part.get("class_name"), part.get("config")
    if not (isinstance(name, str) and isinstance(config, Mapping)):
        return None
    if name in _OP_LAYERS:
        module, _, function = f"tensorflow.{config.get('function')}".rpartition(".")
        if fw.symbols.harmless(module, function) is None:
            return f"calls {printable(function)}, which may do more than compute"
    cls = fw.symbols.lookup("keras.layers", name)
    return fw.symbols.risk(cls, config) if isinstance(cls, type) else RISKY_LAYERS.get(name)


def _import(fw: Framework, consent: Consent, part: Mapping[Any, Any]) -> str | None:
    """Why Keras must not look a name up in the module that a config gives, if it must not.

    With no module, Keras looks only among its own classes and the caller's.
    """
    if "class_name" not in part or (module := part.get("module")) is None:
        return None
    is_function = part["class_name"] == "function"
    name = str(part.get("config") if is_function else part["class_name"])
    registered = name if is_function else str(part.get("registered_name"))
    if registered in consent.custom_objects or fw.symbols.registered(registered):
        return None
    module = str(module)
    homes = _HOMES.get(module) or [re.sub("^tf_keras", "keras", module)]
    if consent.trusts(module) or any(fw.symbols.harmless(home, name) for home in homes):
        return None
    return f"would import {printable(name)} from {printable(module)}"
