"""What every command does about help, mistakes and pipes."""

import os
import subprocess

import kerchive
from cli.terminal import command, kerchive_
from places import GOLDEN_MODELS


def test_it_gives_its_version():
    assert kerchive_("--version").stdout == f"kerchive {kerchive.__version__}\n"


def test_help_has_examples():
    assert "Examples:" in kerchive_("ls", "--help").stdout


def test_a_missing_argument_gets_the_usage():
    assert "Usage:" in kerchive_("inspect", code=2).stderr


def test_a_malformed_option_is_not_echoed_as_it_may_be_a_secret():
    assert "hunter2" not in kerchive_("inspect", "-o", "hunter2", "a.h5", code=2).stderr


def test_an_error_goes_to_stderr_alone(tmp_path):
    missing = kerchive_("inspect", tmp_path / "missing", code=3)
    assert not missing.stdout and missing.stderr.startswith("kerchive: error: There is no file")


def test_a_closed_pipe_ends_it_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        command("inspect", GOLDEN_MODELS / "v1-torch.h5"), stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
