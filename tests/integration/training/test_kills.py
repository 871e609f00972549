"""Real signals, at moments that training does not choose."""

import json
import os
import random
import signal
import time

import pytest

import flavours
import forks
import kerchive
from training import killed

KILLS = 8 if flavours.IS_THOROUGH else 1


def run_until(folder, step, end):
    with forks.start("-m", "training.killed", folder) as process:
        try:
            for line in process.stdout:
                if int(line) >= step:
                    end(process)
                    break
                print(file=process.stdin, flush=True)
            return *process.communicate(timeout=300), process.returncode
        finally:
            process.kill()


@pytest.mark.thorough("tensorflow")
def test_a_script_that_is_killed_again_and_again_ends_as_one_left_alone(tmp_path):
    (alone := tmp_path / "alone").mkdir()
    (folder := tmp_path / "killed").mkdir()
    expected, generator = killed.train(alone), random.Random(flavours.current())

    def kill(process):
        print(file=process.stdin, flush=True)
        time.sleep(generator.random() * 0.06)
        process.kill()

    for step in sorted(generator.choices(range(5, 44), k=KILLS)):
        output, errors, status = run_until(folder, step, kill)
        assert status == -signal.SIGKILL, errors

    output, errors, status = run_until(folder, 51, lambda process: process.terminate())
    assert (status, output) == (-signal.SIGTERM, "the earlier handler\n"), errors
    assert kerchive.Run(folder / "run").latest().step == 51

    output, errors, status = run_until(folder, 99, None)
    assert status == 0, errors
    (line,) = (line for line in errors.splitlines() if line.startswith("kerchive:"))
    assert line.endswith(
        "step-000000051.h5), after batch 3 of epoch 9: exact, confirmed by the next step."
    )
    assert json.loads((folder / "outcome.json").read_text()) == expected
    assert sorted(os.listdir(folder / "run")) == sorted(os.listdir(alone / "run"))
