"""Run the command as a user would."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import flavours

_FRAMEWORKS = ("keras", "tf_keras", "tensorflow", "jax", "torch")
_WITHOUT = f"import runpy, sys; sys.modules.update(dict.fromkeys({_FRAMEWORKS}));"
_MAIN = "runpy.run_module('kerchive', run_name='__main__')"


def command(*arguments):
    start = ("-m", "kerchive") if arguments[:1] == ("convert",) else ("-c", _WITHOUT + _MAIN)
    return [sys.executable, *start, *map(str, arguments)]


def kerchive_(*arguments, code=0, flavour=None, **variables):
    """Only convert can import an ML framework."""
    env = os.environ | flavours.environment(flavour or flavours.current()) | {"COLUMNS": "80"}
    done = subprocess.run(
        command(*arguments), env=env | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def as_json(name, *arguments, **options):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    output = kerchive_(name, "--json", *arguments, **options).stdout
    return json.loads(output, parse_constant=refuse)


def on_a_terminal(*arguments, **variables):
    ours, theirs = pty.openpty()
    env = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"} | variables
    shown = b""
    with subprocess.Popen(command(*arguments), env=env, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown
