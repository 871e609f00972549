"""The MLflow flavor. Logged models name this module, and MLflow calls its `_load_pyfunc`."""

from kerchive.integrations.mlflow import (
    FLAVOR_NAME,
    get_default_pip_requirements,
    load_model,
    load_pyfunc,
    log_model,
    save_model,
)

__all__ = ["FLAVOR_NAME", "get_default_pip_requirements", "load_model", "log_model", "save_model"]

_load_pyfunc = load_pyfunc
