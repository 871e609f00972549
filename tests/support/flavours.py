"""The four ways to run Keras, and fresh processes that run them."""

import functools
import os
import subprocess
import sys
import textwrap
from importlib import metadata
from importlib.util import find_spec

from places import SUPPORT, TESTS

KERAS3 = ("jax", "tensorflow", "torch")
ALL = (*KERAS3, "tf_keras")
# Where a fresh process finds the helpers, and the programs behind the golden files.
IMPORT_PATH = (SUPPORT, TESTS)
# A plain run leaves out the slowest repeats of what another flavour covers.
IS_THOROUGH = bool(os.environ.get("KERCHIVE_THOROUGH"))
HAS_GPU = bool(os.environ.get("KERCHIVE_GPU"))
# Tracing makes many small objects, and Python's default looks for cycles after every 700.
GC_THRESHOLD = 50_000
# Results are compared bit for bit, which only one device and one order of sums allow.
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
ON_GPU = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    "NVIDIA_TF32_OVERRIDE": "0",
    "TF_DETERMINISTIC_OPS": "1",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_FLAGS": "--xla_gpu_deterministic_ops=true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def current():
    return os.environ["KERCHIVE_FLAVOUR"]


@functools.cache
def is_installed(flavour):
    if flavour in KERAS3:
        return bool(find_spec(flavour)) and _version("keras").startswith("3.")
    # Up to TensorFlow 2.15, Keras 2 is its own.
    has_keras2 = bool(find_spec("tf_keras")) or _version("keras").startswith("2.")
    return has_keras2 and bool(find_spec("tensorflow"))


def _version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def environment(flavour):
    return {
        "KERAS_BACKEND": flavour if flavour in KERAS3 else "tensorflow",
        "KERCHIVE_FLAVOUR": flavour,
        # Up to TensorFlow 2.15, Keras 2 is its own, and there is no tf_keras.
        "TF_USE_LEGACY_KERAS": "1" if flavour not in KERAS3 and find_spec("tf_keras") else "0",
        "TF_CPP_MIN_LOG_LEVEL": "3",
        **(ON_GPU if HAS_GPU else ON_CPU),
        "TF_ENABLE_ONEDNN_OPTS": "0",
        "OMP_NUM_THREADS": "1",
    }


def start(*arguments, flavour=None, path=IMPORT_PATH, variables=None, **options):
    env = os.environ | environment(flavour or current()) | (variables or {})
    # What was given to the tests themselves may hold another release of Keras.
    given = filter(None, [os.environ.get("PYTHONPATH")])
    env["PYTHONPATH"] = os.pathsep.join(map(str, (*path, *given)))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, **pipes | options)


def run(*arguments, **options):
    """Run Python in a fresh process, and return what it printed."""
    return output_of(start(*arguments, **options))


def output_of(process):
    """Wait for a process to succeed, and return what it printed."""
    with process:
        try:
            output, errors = process.communicate(timeout=900)
        finally:
            process.kill()
    assert process.returncode == 0, errors[-6000:]
    return output


def script(file, text):
    file.write_text(textwrap.dedent(text))
    return file
