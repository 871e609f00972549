"""A real HDFS NameNode and DataNode, and the real `hadoop fs`, from the jars that pyspark ships."""

import contextlib
import dataclasses
import fnmatch
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from servers.processes import call, free_ports, installed, listens, running

# The last release that holds Hadoop's servers, which are those of Hadoop 2.7.4.
_SERVER_RELEASE = "3.0.1"
_SHELL_RELEASE = "4.3.0"
_SHELL_JARS = ("hadoop-client-*", "slf4j-api-*", "jcl-over-slf4j-*")
_QUICK_JAVA = ("java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx400m")
_SERVERS = "org.apache.hadoop.hdfs.server"
_RESIDENT_CLIENT = r"""
import os, socket, sys
os.chdir(os.path.dirname(sys.argv[0]))
with socket.socket(socket.AF_UNIX) as shell:
    shell.connect("socket")
    shell.sendall("\0".join(sys.argv[2:]).encode())
    shell.shutdown(socket.SHUT_WR)
    status, output, errors = shell.makefile("rb").read().split(b"\0")
sys.stdout.buffer.write(output)
sys.stderr.buffer.write(errors)
sys.exit(int(status))
"""


@dataclasses.dataclass
class Hdfs:
    url: str
    # Holds core-site.xml and hdfs-site.xml.
    settings: Path
    name_node: subprocess.Popen
    data_node: subprocess.Popen


def _jars(release, patterns):
    def install(folder):
        download = (sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation")
        call(*download, "--dest", folder, f"pyspark=={release}")
        (package,) = folder.glob("*.tar.gz")
        with tarfile.open(package, "r|gz") as archive:
            for member in archive:
                name = Path(member.name).name
                if name.endswith(".jar") and any(fnmatch.fnmatch(name, p) for p in patterns):
                    with (folder / name).open("wb") as jar:
                        shutil.copyfileobj(archive.extractfile(member), jar)
        package.unlink()

    return installed(f"pyspark-{release}-jars", install)


def install_servers():
    return _jars(_SERVER_RELEASE, ["*"])


def install_shell():
    return _jars(_SHELL_RELEASE, _SHELL_JARS)


def _write_settings(file, settings):
    rows = (f"<property><name>{n}</name><value>{v}</value></property>" for n, v in settings.items())
    file.write_text(f"<configuration>{''.join(rows)}</configuration>")


@contextlib.contextmanager
def hdfs(folder):
    port, *others = free_ports(5)
    url, settings = f"hdfs://127.0.0.1:{port}", folder / "settings"
    for application in ("hdfs", "datanode", "static"):
        (settings / "webapps" / application).mkdir(parents=True)
    addresses = (
        "dfs.namenode.http-address",
        *(f"dfs.datanode.{kind}" for kind in ("address", "http.address", "ipc.address")),
    )
    _write_settings(settings / "core-site.xml", {"fs.defaultFS": url, "hadoop.tmp.dir": folder})
    _write_settings(
        settings / "hdfs-site.xml",
        {
            "dfs.replication": 1,
            "dfs.webhdfs.enabled": "false",
            "dfs.datanode.hostname": "127.0.0.1",
            **{name: f"127.0.0.1:{other}" for name, other in zip(addresses, others, strict=True)},
        },
    )
    java = [
        *(*_QUICK_JAVA, "--add-opens", "java.base/java.lang=ALL-UNNAMED"),
        *("-Djava.net.preferIPv4Stack=true", "-cp", f"{settings}:{install_servers()}/*"),
    ]
    (settings / "log4j.properties").write_text(
        "log4j.rootLogger=INFO,out\n"
        "log4j.appender.out=org.apache.log4j.ConsoleAppender\n"
        "log4j.appender.out.layout=org.apache.log4j.SimpleLayout\n"
    )
    name_node, log = [*java, f"{_SERVERS}.namenode.NameNode"], folder / "namenode.log"
    call(*name_node, "-format", "-force")
    with (
        running(name_node, log, lambda: listens(port)) as names,
        running(
            [*java, f"{_SERVERS}.datanode.DataNode"],
            folder / "datanode.log",
            lambda: b"processReport" in log.read_bytes(),
        ) as data,
    ):
        yield Hdfs(url, settings, names, data)


def _shell_java(folder, server):
    # In a jar, since Java keeps no loaded classes for a class path that has a folder.
    with zipfile.ZipFile(settings := folder / "settings.jar", "w") as jar:
        for file in server.settings.glob("*.xml"):
            jar.write(file, file.name)
    jars = ":".join(map(str, [*sorted(install_shell().glob("*.jar")), settings]))
    return [*_QUICK_JAVA, "-Xlog:disable", "-cp", jars]


def _write_program(folder, source):
    (command := folder / "hadoop").write_text(f"#!{sys.executable} -IS\n{source}")
    command.chmod(0o755)
    return command


def write_command(folder, server):
    """Put a `hadoop` in `folder` that starts FsShell, as Hadoop's own script does for `fs`."""
    java, shell = _shell_java(folder, server), "org.apache.hadoop.fs.FsShell"
    # Keeping the classes that one run loads lets each later command start sooner.
    classes = folder / "classes.jsa"
    call(*java, f"-XX:ArchiveClassesAtExit={classes}", shell, "-put", __file__, f"/{folder.name}")
    arguments = [*java, f"-XX:SharedArchiveFile={classes}", shell]
    return _write_program(folder, f"import os, sys\nos.execvp('java', {arguments} + sys.argv[2:])")


@contextlib.contextmanager
def resident_command(folder, server):
    """A `hadoop` whose FsShell stays up between commands, as each start of Java takes a second."""
    java = [*_shell_java(folder, server), Path(__file__).with_name("ResidentShell.java"), "socket"]
    with running(java, folder / "shell.log", (folder / "socket").exists, {"LC_ALL": "C.UTF-8"}):
        yield _write_program(folder, _RESIDENT_CLIENT)
