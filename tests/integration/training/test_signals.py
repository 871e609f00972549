"""A signal ends `fit` with a checkpoint, whatever has become of its data workers."""

import json
import signal

import pytest

import forks
import kerchive
from training.signalled import STEP
from zoo.base import FLAVOUR

TERMINATED = -signal.SIGTERM
# Each script's exit status, the steps that it leaves, and words of its last line.
SCRIPTS = {"group_with_a_pool": (TERMINATED, [STEP + 1], "Saved step 10 on SIGTERM")}
if FLAVOUR in ("jax", "torch"):
    SCRIPTS["group_with_a_loader"] = TERMINATED, [STEP], "Saved step 9 on SIGTERM"
if FLAVOUR in ("tensorflow", "torch"):
    SCRIPTS["data_stalls_after_the_signal"] = TERMINATED, [STEP], "Saved step 9 on SIGTERM"
if FLAVOUR == "torch":
    SCRIPTS |= {
        "second_signal": (TERMINATED, [STEP], "Saved step 9 on SIGTERM"),
        "workers_die_first": (TERMINATED, [STEP], "Saved step 9 on SIGTERM"),
        "data_never_comes": (TERMINATED, [STEP], "Saved step 9 on SIGTERM"),
        "another_signal": (-signal.SIGUSR1, [STEP], "Saved step 9 on SIGUSR1"),
        "save_fails": (TERMINATED, [], "Could not save step 9 on SIGTERM: "),
        "ctrl_c": (3, [STEP], "Saved step 9 on Ctrl-C"),
        "ctrl_c_twice": (3, [], "Press Ctrl-C again"),
    }


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals")
    lines = forks.run("-m", "training.signalled", folder, *SCRIPTS).splitlines()
    return folder, dict(map(json.loads, lines))


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_saves_and_exits_and_leaves_no_process(ended, name):
    folder, statuses = ended
    status, steps, words = SCRIPTS[name]
    errors = (folder / name / "errors").read_text()
    assert (statuses[name], kerchive.Run(folder / name / "run").steps()) == (status, steps), errors
    assert words in [line for line in errors.splitlines() if line.startswith("kerchive:")][-1]


@pytest.mark.only("torch")
def test_sigterm_waits_for_the_write_of_another_run(tmp_path):
    program = """if True:
        import glob, signal, sys, time, kerchive
        from kerchive.stores.local import LocalFile
        from training.kit import calls, fit, network

        def slowly(self, *arguments, publish=LocalFile.publish, **options):
            while self.path.parent.name == "other" and not glob.glob(f"{own}/step-*.h5"):
                time.sleep(0.5)
            return publish(self, *arguments, **options)

        def stop(batch, logs):
            kerchive.Run(other).save(1, network(), background=True)
            signal.raise_signal(signal.SIGTERM)

        own, other = sys.argv[1:]
        LocalFile.publish = slowly
        fit(network(), calls.LambdaCallback(on_train_batch_end=stop), kerchive.Checkpoint(own))
    """
    with forks.start("-c", program, tmp_path / "own", tmp_path / "other") as process:
        errors = process.communicate(timeout=300)[1]
    assert process.returncode == TERMINATED, errors
    assert [kerchive.Run(tmp_path / name).steps() for name in ("own", "other")] == [[1], [1]]
