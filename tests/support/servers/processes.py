"""Install a server once, and run it for the length of a block."""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import time

from places import ROOT

INSTALLS = ROOT / "build" / "services"
PATIENCE_SECONDS = 180

# Cloud clients look for credentials at a metadata address unless they are told not to.
CLIENT_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}


def installed(name, install):
    """The folder that `install(folder)` filled, now or in an earlier run."""
    folder = INSTALLS / name
    INSTALLS.mkdir(parents=True, exist_ok=True)
    with open(INSTALLS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            (folder / "ready").touch()
    return folder


def call(*arguments):
    if shutil.which(arguments[0]) is None:
        raise RuntimeError(f"The tests with servers need {arguments[0]} on the PATH.")
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise RuntimeError(f"{arguments[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def free_ports(count):
    """From below the range that outgoing connections take theirs from."""
    ports = set()
    while len(ports) < count:
        port = 20000 + int.from_bytes(os.urandom(2)) % 12000
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.add(port)
    return list(ports)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(arguments, log, is_ready, env=None):
    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, arguments)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=log.parent,
            env=os.environ | (env or {}),
            # Or a Ctrl-C would end the server before its clients.
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                said = log.read_text(errors="replace")[-4000:]
                raise RuntimeError(f"{log.stem} did not start:\n{said}")
            time.sleep(0.1)
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def stopped(process):
    """The server keeps its connections, and answers none."""
    process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        yield
    finally:
        process.send_signal(signal.SIGCONT)
