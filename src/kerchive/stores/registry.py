"""Choose the driver for a URL."""

import importlib
import importlib.util
import re
from typing import Any, NamedTuple

from kerchive.display import printable
from kerchive.errors import KerchiveError, StoreError, UsageError
from kerchive.stores import redaction, urls
from kerchive.stores.drivers import hadoop
from kerchive.stores.drivers.base import Driver
from kerchive.stores.drivers.command import CommandDriver, CommandStore
from kerchive.stores.remote import Connection, RemoteFile, described
from kerchive.stores.timeouts import DEADLINE_OPTION, DEADLINE_SECONDS, TimedCalls


class _Driver(NamedTuple):
    """One of our drivers."""

    # Its module in `drivers/`, and also its extra.
    name: str
    package: str
    # A pattern for the class that fsspec itself has for the driver's schemes.
    stock_class: str = ""


_HDFS = _Driver("hdfs", "hdfs_native", r"hdfs_native\.|fsspec\.implementations\.arrow\.")
_HTTP = _Driver("http", "aiohttp", r"fsspec\.implementations\.http\.")
_DRIVERS = {
    **dict.fromkeys(("s3", "s3a"), _Driver("s3", "s3fs", r"s3fs\.")),
    **dict.fromkeys(("gs", "gcs"), _Driver("gcs", "gcsfs", r"gcsfs\.")),
    **dict.fromkeys(("az", "abfs", "abfss"), _Driver("azure", "adlfs", r"adlfs\.")),
    **dict.fromkeys(("hdfs", "viewfs"), _HDFS),
    **dict.fromkeys(("http", "https"), _HTTP),
    "memory": _Driver("memory", "fsspec", r"fsspec\.implementations\.memory\."),
}
_GENERIC = _Driver("generic", "fsspec")
# Schemes that name no file on a store, each with the way out.
_NOT_STORES = {
    **dict.fromkeys(
        ("runs", "models", "mlflow-artifacts"),
        "Use log_model and load_model of kerchive.mlflow, or mlflow.artifacts.download_artifacts.",
    ),
    **dict.fromkeys(
        ("wandb", "wandb-artifact", "kaggle"), "Copy the file with that service's own client."
    ),
}
# Hadoop's and the clouds' schemes that fsspec knows only with a further driver, if at all.
_OTHER_STORES = ("s3n", "wasb", "wasbs", "azureml", "maprfs", "o3fs", "ofs", "obs", "cos", "r2")
_registered: dict[str, CommandStore] = {}


def register_store(scheme: str, store: CommandStore) -> None:
    """Have `store` serve the URLs that start with `scheme://`, in this process.

    Examples:
        After this, every call takes URLs such as `ofs://volume/model.h5`.

        >>> kerchive.register_store("ofs", kerchive.hadoop_store(["ozone", "fs"]))
    """
    if not isinstance(scheme, str) or not re.fullmatch(r"[A-Za-z][\w+.-]+", scheme):
        raise UsageError(f'{scheme!r} is not a URL scheme. Give a name such as "myfs".')
    if not isinstance(store, CommandStore):
        raise UsageError(f"Expected a CommandStore, but got a {type(store).__name__}.")
    _registered[scheme.lower()] = store


def is_registered(scheme: str) -> bool:
    return scheme in _registered


def has_driver(text: str) -> bool:
    """Whether a URL has a driver of its own here, and not just Hadoop's command as a last hope."""
    import fsspec

    if (url := urls.parse(text, from_path_object=False)) is None or url.is_chained:
        return True
    if url.scheme in _registered or url.scheme.startswith("hadoop+"):
        return True
    is_known = url.scheme in (*_DRIVERS, *fsspec.available_protocols(), *fsspec.registry)
    return is_known and importlib.util.find_spec(_driver_for(url).package) is not None


def refuse_as_path(scheme: str) -> None:
    """Refuse a path that starts with a known `scheme:/`, since it was not meant as a folder."""
    import fsspec

    local = f'For a local folder named "{scheme}:", give its absolute path.'
    if scheme in _NOT_STORES:
        raise UsageError(f"kerchive cannot reach a {scheme}:/ URI. {_NOT_STORES[scheme]} {local}")
    known = (*_DRIVERS, *_OTHER_STORES, *_registered, *fsspec.available_protocols())
    if scheme.removeprefix("hadoop+") in (*known, *fsspec.registry):
        raise UsageError(
            f'A {scheme} URL has two slashes, as in "{scheme}://...". pathlib drops one of them, '
            f"so pass the URL as a str. {local}"
        )


def main_scheme(scheme: str) -> str:
    """One name for all the schemes of a store, such as "s3" for "s3a"."""
    scheme = scheme.removeprefix("hadoop+")
    return _DRIVERS[scheme].name if scheme in _DRIVERS else scheme


def remote(url: urls.Url, options: dict[str, Any]) -> RemoteFile:
    """The file at a URL, on the driver that serves it."""
    name, redact = redaction.public_name(url.text), redaction.Redactor(url.text, options)
    deadline = options.pop(DEADLINE_OPTION, DEADLINE_SECONDS)
    if not isinstance(deadline, int | float) or not 0 < deadline < 1e9:
        raise UsageError(f"{DEADLINE_OPTION} takes a positive number of seconds.")
    try:
        driver, path = _connect(url, options, calls := TimedCalls(deadline))
    except KerchiveError:
        raise
    except Exception as error:
        cause = redact(described(error))
        raise StoreError(f"Could not reach {name}: {cause}. Check storage_options.") from None
    connection = Connection(driver, lambda: _connect(url, options, calls)[0])
    return RemoteFile(connection, path, name, redact)


def _connect(url: urls.Url, options: dict[str, Any], calls: TimedCalls) -> tuple[Driver, str]:
    if store := _command_store(url):
        if options:
            raise UsageError(f"A store run by a command takes no option but {DEADLINE_OPTION}.")
        return CommandDriver(store, calls), url.text.removeprefix("hadoop+")
    extra, package, _ = _driver_for(url)
    if importlib.util.find_spec(package) is None:
        also = ", or put the hadoop command on the PATH" if extra == "hdfs" else ""
        raise StoreError(
            f"{url.scheme}:// needs the package {package}. Install kerchive[{extra}]{also}."
        )
    module = importlib.import_module(f"kerchive.stores.drivers.{extra}")
    # A cached listing would give the size of a file that has since been replaced.
    connected: tuple[Driver, str] = module.connect(
        url, options | {"use_listings_cache": False}, calls
    )
    return connected


def _driver_for(url: urls.Url) -> _Driver:
    """The driver for a URL. A file system that a user has registered comes first."""
    from fsspec.registry import known_implementations, registry

    if url.is_chained or url.scheme not in _DRIVERS:
        return _GENERIC
    driver = _DRIVERS[url.scheme]
    if chosen := registry.get(url.scheme):
        origin = f"{chosen.__module__}.{chosen.__name__}"
    else:
        origin = known_implementations.get(url.scheme, {}).get("class")
    return _GENERIC if origin and not re.match(driver.stock_class, origin) else driver


def _command_store(url: urls.Url) -> CommandStore | None:
    """The tool that serves a URL, if one was registered or no driver is installed."""
    import fsspec

    if url.scheme in _registered:
        return _registered[url.scheme]
    if url.scheme.startswith("hadoop+"):
        return hadoop.hadoop_store()
    is_unknown = url.scheme not in (*_DRIVERS, *fsspec.available_protocols(), *fsspec.registry)
    if is_unknown and url.scheme in _NOT_STORES:
        refuse_as_path(url.scheme)
    lacks_hdfs = _driver_for(url) is _HDFS and importlib.util.find_spec(_HDFS.package) is None
    if (is_unknown or lacks_hdfs) and hadoop.installed():
        return hadoop.hadoop_store()
    if is_unknown:
        raise UsageError(
            f"No store serves {printable(url.scheme)}:// URLs. Install an fsspec driver for it, "
            "or name its commands with kerchive.register_store."
        )
    return None
