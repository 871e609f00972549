"""What `model_from_json` does under `patch_keras`."""

import contextlib
import io
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from kerchive import detect, stores
from kerchive.architecture.trust import Consent
from kerchive.errors import KerchiveError
from kerchive.frameworks import patching
from kerchive.integrations import keras_errors, stock_checks
from kerchive.integrations.keras_calls import KerasCalls, Stock
from kerchive.legacy import importing
from kerchive.legacy.readers.file import KerasFile
from kerchive.loading import checks

_NAME = "the model's JSON"
# The models that kerchive has built from an earlier Keras's JSON, by id. This Keras may list
# their weights in another order than the files that go with them do.
converted = weakref.WeakValueDictionary[int, Any]()


class KerasJson(KerasCalls):
    """The patched `model_from_json` of one Keras."""

    def model_from_json(
        self, stock: Stock, json_string: Any, custom_objects: Mapping[str, Any] | None = None
    ) -> Any:
        consent = self._consent(custom_objects, safe_mode=None)
        file = _as_file(json_string)
        ways: list[Callable[[], Any]] = [
            lambda: self._with_keras(stock, json_string, consent),
            *([lambda: self._convert(file, consent)] if file else []),
        ]
        if file and self._is_earlier(file):
            # Keras takes some of an earlier one's configs, and then computes something else.
            ways.reverse()
        failures: list[Exception] = []
        for way in ways:
            try:
                return way()
            except Exception as error:
                if isinstance(error, KerchiveError) and keras_errors.is_refusal(error):
                    raise keras_errors.as_keras_raises(error) from error.__cause__
                failures.append(error)
        first, last = failures[0], failures[-1]
        raise keras_errors.also_like(first, last) if isinstance(first, KerchiveError) else first

    def _with_keras(self, stock: Stock, text: Any, consent: Consent) -> Any:
        fw = self._framework()
        with (
            stock_checks.checking_configs(fw, _NAME, consent),
            self._package.safe_mode(not consent.run_code),
            patching.unpatched(),
        ):
            return stock(text, dict(consent.custom_objects))

    def _convert(self, file: KerasFile, consent: Consent) -> Any:
        with checks.explaining_failures(file):
            model = importing.load_foreign(file, self._framework().name, consent, compile=True)
        converted[id(model)] = model
        return model


def _as_file(text: Any) -> KerasFile | None:
    """The JSON as kerchive reads it. None if it is not a model's: Keras takes any object's."""
    if not isinstance(text, str | bytes | bytearray):
        return None
    content = text.encode(errors="replace") if isinstance(text, str) else text
    with contextlib.suppress(KerchiveError):
        file = detect.open_file(_NAME, stores.locate(io.BytesIO(content)).open())
        if isinstance(file, KerasFile) and importing.is_architecture_alone(file):
            return file
    return None
