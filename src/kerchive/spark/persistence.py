"""Save and load a stage as Spark ML does: its metadata, and a table with all that is not JSON."""

import json
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader, MLWriter

from kerchive.architecture.trust import Consent
from kerchive.display import printable
from kerchive.errors import TrustError
from kerchive.integrations import environment_consent
from kerchive.legacy import stock_configs
from kerchive.spark import stored
from kerchive.state.credentials import is_credential

_ROW_BYTES = 16 << 20
_PACKAGE = "kerchive.spark"
# Credentials are never written, and a stage cannot give itself consent.
_LEFT_OUT = ("storage_options", "trusted", "run_code")
_URL_WITH_PASSWORD = re.compile(r"://[^/@\s]*:[^/@\s]+@")


def _is_json(value: Any) -> bool:
    try:
        return bool(type(copy := json.loads(json.dumps(value))) is type(value) and copy == value)
    except (TypeError, ValueError):
        return False


def _is_secret(variable: str, value: Any) -> bool:
    """Whether an environment variable is a credential, or a URL with a password in it."""
    return is_credential(variable, str(value)) or bool(_URL_WITH_PASSWORD.search(str(value)))


def _import_name(cls: type) -> str:
    """The name that a Pipeline will import a stage's class by: for ours, the public one."""
    is_ours = getattr(sys.modules[_PACKAGE], cls.__name__, None) is cls
    return f"{_PACKAGE if is_ours else cls.__module__}.{cls.__name__}"


class StageWriter(MLWriter):  # type: ignore[misc]
    """Saves a stage. `replaced` has the values to store in place of some parameters' own."""

    def __init__(self, stage: Any, replaced: dict[str, Any]) -> None:
        super().__init__()
        self._stage = stage
        self._replaced = replaced

    def saveImpl(self, path: str) -> None:
        stage, session = self._stage, self.sparkSession
        values = {p.name: stage.getOrDefault(p) for p in stage.params if stage.isSet(p)}
        values = {n: v for n, v in (values | self._replaced).items() if n not in _LEFT_OUT}
        if isinstance(environment := values.get("backend_env"), Mapping):
            values["backend_env"] = {n: v for n, v in environment.items() if not _is_secret(n, v)}
        plain = {name: value for name, value in values.items() if _is_json(value)}
        blob = stored.encode({n: value for n, value in values.items() if n not in plain})
        starts = range(0, len(blob), _ROW_BYTES)
        rows = [(start, blob[start : start + _ROW_BYTES]) for start in starts]
        table = session.createDataFrame(rows, "start long, content binary")
        table.write.parquet(os.path.join(path, "data"))
        # An empty dict would stand for all parameters.
        plain.setdefault("backend_env", None)
        extra = {"class": _import_name(type(stage))}
        DefaultParamsWriter.saveMetadata(stage, path, self.sc, extraMetadata=extra, paramMap=plain)


class StageReader(MLReader):  # type: ignore[misc]
    """Loads a stage that `StageWriter` saved."""

    def __init__(self, cls: type) -> None:
        super().__init__()
        self._cls = cls

    def load(self, path: str) -> Any:
        metadata = DefaultParamsReader.loadMetadata(path, self.sc)
        name = f"the stage {printable(metadata['uid'])}"
        table = self.sparkSession.read.parquet(os.path.join(path, "data"))
        if table.dtypes != [("start", "bigint"), ("content", "binary")]:
            raise stored.damaged(name, f"its table has the columns {printable(table.dtypes)}")
        blob = bytearray()
        for start, content in sorted(table.dropna().collect()):
            if start != len(blob):
                raise stored.damaged(name, "rows of its table are missing or repeated")
            blob += content
        with environment_consent.from_environment() as consent:
            values = metadata["paramMap"] | stored.decode(bytes(blob), name, consent)
            if not consent.run_code:
                _check_settings(values, name, consent)
        stage = self._cls()
        stage._resetUid(metadata["uid"])
        return stage.setParams(**{n: value for n, value in values.items() if n not in _LEFT_OUT})


def _check_settings(values: dict[str, Any], name: str, consent: Consent) -> None:
    """Raise if plain data among the parameters would have `fit` or `transform` load code."""
    for variable, text in (values.get("backend_env") or {}).items():
        if re.search(r"[/\\:]", str(text)):
            raise TrustError(
                f"Loading {name} needs your consent: it sets {printable(variable)} to a path or an "
                "address, from which the workers may load code.",
                run_code=True,
            )
    configs = [values.get(key) for key in ("optimizer", "loss", "metrics")]
    if any(configs):
        fw = stored.framework_of(values.get("model"))
        if refusal := stock_configs.refusal(fw, consent, f"Loading {name}", configs):
            raise refusal
