"""The package as it is built and installed, outside the checkout."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
import zipfile

import pytest

import flavours
import manual
from places import GOLDEN_MODELS, OLD_FILES, ROOT

pytestmark = pytest.mark.services
GOLDEN = GOLDEN_MODELS / "v1-jax.h5"
ROUND_TRIP = """
import atexit, sys
import keras, numpy as np, kerchive

assert "site-packages" in kerchive.__file__
x = np.ones((2, 4))
if sys.argv[1] == "save":
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    np.save("y.npy", model(x))
    atexit.register(lambda: kerchive.save(model, "model.h5"))
else:
    np.testing.assert_array_equal(kerchive.load("model.h5")(x), np.load("y.npy"))
    print("same")
"""
# train.py, made to save every two steps, and killed in the last epoch of its second fit.
KILLED = """
import os, runpy, signal
import keras, kerchive

class Killed(kerchive.Checkpoint):
    def __init__(self, url, **options):
        super().__init__(url, **options | {"every_steps": 2, "background": False})

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        super().on_epoch_begin(epoch, logs)

kerchive.Checkpoint = Killed
runpy.run_path("train.py", run_name="__main__")
"""


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def follow_the_tutorial(python, folder, env):
    """Its scripts and commands as the page has them, on few pictures."""
    folder.mkdir()
    here = {"cwd": folder, "env": env}
    page = manual.page("tutorial")
    for name in "train.py", "predict.py":
        (folder / name).write_text(manual.titled(page, name))
    call(python, ROOT / "examples" / "tutorial" / "prepare.py", 40, **here)

    killed = subprocess.run([python, "-c", KILLED], capture_output=True, text=True, **here)
    assert killed.returncode == -signal.SIGKILL, killed.stderr[-3000:]
    resumed = subprocess.run([python, "train.py"], capture_output=True, text=True, **here)
    assert resumed.returncode == 0, resumed.stderr[-3000:]
    assert "exact, confirmed by the next step" in resumed.stderr
    assert "Epoch 2/2" not in resumed.stdout and "Epoch 4/4" in resumed.stdout

    typed = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    commands = re.findall(r"^kerchive (.*)", typed, re.MULTILINE)
    shown = [call(python.with_name("kerchive"), *line.split(), **here) for line in commands]
    assert "latest" in shown[0] and "the same" in shown[1] and "backbone" in shown[2]
    colleague = "import sys; sys.modules['kerchive'] = None; import predict"
    assert call(python, "-c", colleague, **here).strip() in ("hexagon", "square", "triangle")


def test_the_wheel_and_a_git_url_install_and_work(tmp_path):
    call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
    (wheel,), (_,) = (tmp_path.glob(f"dist/*{ending}") for ending in (".whl", ".tar.gz"))
    assert "kerchive/py.typed" in zipfile.ZipFile(wheel).namelist()

    call(sys.executable, "-m", "venv", tmp_path / "venv")
    python, command = (tmp_path / "venv" / "bin" / name for name in ("python", "kerchive"))
    pins = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["pins"]
    (constraints := tmp_path / "constraints.txt").write_text("\n".join(pins))
    install = python, "-m", "pip", "install", "--constraint", constraints
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "KERAS_BACKEND")}
    here = {"cwd": tmp_path, "env": env}
    call(*install, wheel, **here)
    assert "keras" not in call(python, "-m", "pip", "freeze")
    assert "Dense" in call(command, "inspect", GOLDEN, **here)
    assert "Dense" in call(command, "inspect", OLD_FILES / "tf20_adam.h5", **here)

    call(*install, "--no-compile", f"{wheel}[jax]", "grain", "pillow", **here)
    script = flavours.script(tmp_path / "trip.py", ROUND_TRIP)
    on_jax = {"cwd": tmp_path, "env": env | {"KERAS_BACKEND": "jax"}}
    call(python, script, "save", **on_jax)
    assert call(python, script, "load", **on_jax) == "same\n"
    assert "the same" in call(command, "convert", "model.h5", "model.keras", **here)
    follow_the_tutorial(python, tmp_path / "from-wheel", on_jax["env"])

    # A repository of the working tree, which need not be committed or a clone itself.
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = "git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"
    for step in ["init"], ["add", "."], ["commit", "--message", "Test"]:
        call(*git, *step)
    call(*install, "--force-reinstall", "--no-deps", f"git+{repository.as_uri()}", **here)
    assert "is whole" in call(command, "verify", "model.h5", **here)
    if flavours.IS_THOROUGH:
        follow_the_tutorial(python, tmp_path / "from-git", on_jax["env"])
