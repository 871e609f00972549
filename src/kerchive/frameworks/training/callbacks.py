"""What Keras's own callbacks keep, and where."""

import contextlib
import os
from typing import IO, Any

# All else on them is a setting, or is worked out again from the settings.
PROGRESS = frozenset(
    {
        *("best", "best_epoch", "best_weights", "wait", "stopped_epoch", "cooldown_counter"),
        *("epochs_since_last_save", "_batches_seen_since_last_saving", "_last_batch_seen"),
        *("_current_epoch", "history", "epoch", "_global_train_batch", "_global_test_batch"),
        "_ema_weights_in_model",
    }
)


def prepare(callback: Any) -> None:
    """Some releases set `best` when they first work out which way a metric improves."""
    if getattr(callback, "monitor_op", ...) is None:
        with contextlib.suppress(AttributeError, ValueError):
            callback._set_monitor_op()


class CsvLog:
    """A CSVLogger's file. It may hold rows from after a checkpoint, or have just been emptied."""

    def __init__(self, keras: Any, logger: Any) -> None:
        self._base = keras.callbacks.CSVLogger
        self._logger = logger
        self.filename: str = logger.filename
        self.appends: bool = logger.append
        self._is_rewritten = False

    def _open(self, mode: str) -> IO[bytes]:
        if "://" not in self.filename:
            return open(self.filename, mode)
        import tensorflow as tf

        return tf.io.gfile.GFile(self.filename, mode)  # type: ignore[no-any-return]

    def read(self) -> bytes:
        # TensorFlow's files are emptied only when the first row is written.
        has_rows = self._logger.writer is not None or self._logger.keys is not None
        if not (has_rows or self.appends or self._is_rewritten):
            return b""
        if "://" not in self.filename and not os.path.isfile(self.filename):
            return b""
        try:
            with self._open("rb") as file:
                return file.read()
        except Exception:
            if has_rows:
                raise
            return b""

    def rewrite(self, content: bytes) -> None:
        logger = self._logger
        logger.csv_file.close()
        with self._open("wb") as file:
            file.write(content)
        keys, logger.append, logger.writer = logger.keys, True, None
        self._base.on_train_begin(logger)
        logger.keys, logger.append, self._is_rewritten = keys, self.appends, True

    def state(self) -> dict[str, Any]:
        return {"content": self.read(), "keys": self._logger.keys and list(self._logger.keys)}

    def put(self, stored: dict[str, Any]) -> None:
        self._logger.keys = stored["keys"]
        self.rewrite(stored["content"])
