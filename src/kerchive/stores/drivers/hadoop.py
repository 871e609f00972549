"""`hadoop fs`, which reaches every file system that a cluster is set up for."""

import os
import re
import shutil
from collections.abc import Sequence

from kerchive.errors import UsageError
from kerchive.stores.drivers.command import CommandStore


def installed() -> str | None:
    """The path of the hadoop command, or None."""
    home = os.environ.get("HADOOP_HOME")
    return shutil.which("hadoop") or (home and shutil.which(f"{home}/bin/hadoop")) or None


def _escape_patterns(url: str) -> str:
    scheme, _, rest = url.partition("://")
    authority, slash, path = rest.partition("/")
    return f"{scheme}://{authority}{slash}" + re.sub(r"[][*?{}\\^]", r"\\\g<0>", path)


def hadoop_store(command: Sequence[str] | None = None) -> CommandStore:
    """The store behind `hadoop fs`, or behind another `command` that takes its arguments.

    Examples:
        >>> store = kerchive.hadoop_store(["ozone", "fs"])
        >>> list(store.get[:2])
        ['ozone', 'fs']
    """
    if isinstance(command, str):
        raise UsageError('hadoop_store takes a list of arguments, such as ["hdfs", "dfs"].')
    shell = [installed() or "hadoop", "fs"] if command is None else list(command)
    return CommandStore(
        get=[*shell, "-get", "{url}", "{local}"],
        put=[*shell, "-put", "{local}", "{url}"],
        # It refuses a target that exists. `-put -f` would delete the old file first.
        move=[*shell, "-mv", "{url}", "{target}"],
        delete=[*shell, "-rm", "-skipTrash", "{url}"],
        list=[*shell, "-ls", "{url}"],
        make_folder=[*shell, "-mkdir", "-p", "{url}"],
        entry=r"(?:(?P<folder>d)|[-l])[-rwxtT+]{9,10} .*/(?P<name>[^/]+)",
        missing=r"(?m)^\w+: .*No such file or directory",
        denied=r"Permission denied|AccessControlException",
        attempts=1,
        quote=_escape_patterns,
        # Java reads its arguments and prints names in the locale's encoding.
        env={"LC_ALL": "C.UTF-8"},
    )
