"""The settings of Hadoop's that its own client applies to a new file, and hdfs-native does not."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from kerchive.display import printable
from kerchive.errors import UsageError


class NewFiles(NamedTuple):
    """How files are made. None leaves a setting to the NameNode."""

    replication: int | None
    block_bytes: int | None
    umask: int


def read(options: Mapping[str, str]) -> NewFiles:
    """The settings in `options`, and else in Hadoop's configuration files."""
    settings = _from_files(options.get("config_dir")) | dict(options)
    try:
        replication, block = settings.get("dfs.replication"), settings.get("dfs.blocksize")
        return NewFiles(
            int(replication) if replication else None,
            _bytes(block) if block else None,
            _umask(settings.get("fs.permissions.umask-mode", "022")),
        )
    except ValueError as error:
        raise UsageError(
            f"Check dfs.replication, dfs.blocksize and the umask: {printable(error)}."
        ) from None


def _from_files(folder: str | None) -> dict[str, str]:
    home = os.environ.get("HADOOP_HOME")
    folder = folder or os.environ.get("HADOOP_CONF_DIR") or (home and f"{home}/etc/hadoop")
    files = [Path(folder, name) for name in ("core-site.xml", "hdfs-site.xml")] if folder else []
    return {
        item.findtext("name", "").strip(): item.findtext("value", "").strip()
        for file in files
        if file.exists()
        for item in ElementTree.parse(file).iter("property")
    }


def _bytes(text: str) -> int:
    """A size such as "134217728" or "128m"."""
    power = " kmgt".find(text[-1].lower())
    return int(text[:-1]) << 10 * power if power > 0 else int(text)


def _umask(text: str) -> int:
    """A umask in octal, or as the rights that it leaves, such as "u=rwx,g=rx,o="."""
    if "=" not in text:
        return int(text, 8)
    allowed = 0
    for who, rights in re.findall(r"([ugoa]+)=([rwx]*)", text):
        bits = sum(4 >> "rwx".index(right) for right in set(rights))
        for group in who.replace("a", "ugo"):
            allowed |= bits << 3 * "ogu".index(group)
    return 0o777 & ~allowed
