"""`Checkpoint(best=...)`."""

import os
import shutil

import pytest

import forks
import kerchive
from kerchive.stores.local import LocalFile
from training.kit import ONE, ONE_OF_EACH, Crash, CrashAt, calls, fit, network, said
from zoo.base import assert_same, values

NAN = float("nan")


class Scores(calls.Callback):
    """Gives each epoch a made-up score. The weights after each go into `weights`."""

    def __init__(self, *scores):
        super().__init__()
        self.scores = scores

    def on_epoch_end(self, epoch, logs=None):
        logs["val_loss"] = logs["score"] = self.scores[epoch]
        WEIGHTS[epoch] = values(self.model.weights)


WEIGHTS = {}


def assert_holds(file, epoch):
    kerchive.restore(model := network(), file)
    assert_same(values(model.weights), WEIGHTS[epoch])


@pytest.mark.parametrize(
    "name",
    [
        "best.h5",
        pytest.param("best.keras", marks=ONE_OF_EACH),
        pytest.param("best.safetensors", marks=ONE),
    ],
)
def test_the_best_epoch_stays_in_the_file_across_restarts(tmp_path, name):
    best, scores = f"memory://{tmp_path.name}/{name}", (NAN, 3, 1, 2, 1)
    for epochs in (3, 5):
        fit(network(), Scores(*scores), kerchive.Checkpoint(tmp_path, best=best), epochs=epochs)
        assert_holds(best, 2)
        # The checkpoints are enough.
        for hidden in tmp_path.glob(".*"):
            hidden.unlink()


@ONE
def test_a_best_epoch_after_the_last_checkpoint_is_remembered(tmp_path, path):
    def attempt(*callbacks):
        checkpoint = kerchive.Checkpoint(tmp_path / "run", every_epochs=3, best=path)
        fit(network(), Scores(5, 4, 3, 2, 1, 9), checkpoint, *callbacks, epochs=6)

    for epoch in (5, 4):
        with pytest.raises(Crash):
            attempt(CrashAt(epoch))
        assert_holds(path, 4)


@ONE
@pytest.mark.parametrize(
    "options",
    [
        {"monitor": "score"},
        {"monitor": "val_loss", "mode": "max"},
        {"keep": kerchive.Keep(best=1, monitor="score")},
    ],
)
def test_the_metric_is_given_or_is_that_of_keep(tmp_path, path, options):
    fit(network(), Scores(1, 3, 2), kerchive.Checkpoint(tmp_path / "run", best=path, **options))
    assert_holds(path, 1)


class Poison(calls.Callback):
    """Makes the weights NaN during one epoch's end, and good again for the next."""

    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch + 1:
            self.model.set_weights(WEIGHTS[self.epoch])

    def on_epoch_end(self, epoch, logs=None):
        if epoch == self.epoch:
            self.model.set_weights([w * NAN for w in WEIGHTS[epoch]])


@ONE
@pytest.mark.parametrize(("scores", "best"), [((2, 1, 3), 0), ((1, 3, 2), 2)])
def test_weights_with_nan_are_not_best_whatever_their_score(tmp_path, path, scores, best):
    checkpoint = kerchive.Checkpoint(tmp_path / "run", best=path)
    with said():
        fit(network(), Scores(*scores), Poison(scores.index(1)), checkpoint)
    assert_holds(path, best)


@ONE
def test_a_metric_that_is_never_finite_is_reported(tmp_path, path):
    with said() as warned:
        fit(network(), Scores(NAN, NAN, NAN), kerchive.Checkpoint(tmp_path / "run", best=path))
    assert "nothing was written" in warned[0]


@ONE
def test_the_command_line_goes_by_the_same_metric(tmp_path, path):
    options = {"best": path, "monitor": "val_loss", "mode": "max"}
    fit(network(), Scores(1, 3, 2), kerchive.Checkpoint(tmp_path / "run", **options))
    forks.run("-m", "kerchive", "convert", tmp_path / "run", tmp_path / "taken.h5", "--best")
    assert_holds(tmp_path / "taken.h5", 1)


@ONE
def test_a_file_that_has_gone_is_reported_and_made_again(tmp_path, path):
    fit(network(), Scores(1, 3, 2), kerchive.Checkpoint(tmp_path / "run", best=path), epochs=1)
    os.remove(path)
    with said() as warned:
        fit(network(), Scores(1, 3, 2), kerchive.Checkpoint(tmp_path / "run", best=path))
    assert "is not there" in warned[0]
    assert_holds(path, 2)


@ONE
@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda run: {"best": run / "b.h5"}, "best= monitors 'val_loss'"),
        (lambda run: {"best": run / "b.h5", "filename": "b.h5"}, "would replace a checkpoint"),
        (lambda run: {"best": run / "b.h5", "monitor": "odd"}, "better when low"),
        (lambda run: {"best": "runs:/1/b.h5"}, "cannot reach"),
        (lambda run: {"best": 1}, "takes a path"),
        (lambda run: {"monitor": "loss"}, "go with best="),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, options, words):
    with pytest.raises(kerchive.UsageError, match=words):
        fit(network(), kerchive.Checkpoint(tmp_path, **options(tmp_path)))
    assert not (tmp_path / "b.h5").exists()


@ONE
@pytest.mark.filterwarnings("ignore::kerchive.FormatWarning")
@pytest.mark.parametrize("name", ["best.h5", "best.weights.h5", "best.safetensors"])
def test_another_runs_file_is_refused_before_training(tmp_path, name):
    best = tmp_path / name

    def attempt(run, epochs, model=None):
        checkpoint = kerchive.Checkpoint(tmp_path / run, best=best)
        fit(model or network(), Scores(3, 2, 1), checkpoint, epochs=epochs)

    attempt("first", 1)
    before, model = best.read_bytes(), network()
    with pytest.raises(kerchive.ExistsError, match="this run did not write it"):
        attempt("second", 2, model)
    assert best.read_bytes() == before and int(model.optimizer.iterations) == 0
    best.rename(tmp_path / "moved")
    attempt("second", 2)
    # The first run has finished, but may not go on with a file that is now the second's.
    attempt("first", 1)
    with pytest.raises(kerchive.ExistsError):
        attempt("first", 2)
    assert_holds(best, 1)
    kerchive.Run(tmp_path / "second").clear()
    with pytest.raises(kerchive.ExistsError):
        attempt("second", 1)


@ONE
def test_a_file_that_another_run_writes_meanwhile_is_not_replaced(tmp_path, path):
    other = calls.LambdaCallback(on_epoch_begin=lambda *_: path.write_bytes(b"another's"))
    with pytest.raises(kerchive.ExistsError):
        fit(network(), Scores(1), other, kerchive.Checkpoint(tmp_path / "run", best=path), epochs=1)
    assert path.read_bytes() == b"another's"


@ONE
@pytest.mark.filterwarnings("ignore::kerchive.FormatWarning")
@pytest.mark.parametrize("name", ["best.h5", "best.keras"])
def test_a_run_knows_its_file_and_its_score_wherever_it_is_killed(tmp_path, monkeypatch, name):
    def attempt(folder, *scores):
        checkpoint = kerchive.Checkpoint(folder / "run", best=folder / name, background=False)
        fit(network(), Scores(*scores), checkpoint, epochs=len(scores))

    def copy_after_commit(self, *arguments, commit=LocalFile._commit, **options):
        commit(self, *arguments, **options)
        if "best" in self.path.name and (tmp_path / "live" / name).exists():
            kills.append(shutil.copytree(tmp_path / "live", tmp_path / f"kill-{len(kills)}"))

    kills = []
    with monkeypatch.context() as patch:
        patch.setattr(LocalFile, "_commit", copy_after_commit)
        attempt(tmp_path / "live", 2, 1)
    # Before the first checkpoint, and just before and just after the second file's commit.
    assert [len(kerchive.Run(kill / "run").list()) for kill in kills] == [0, 1, 1]
    for kill, worse in zip(kills, (2.5, 2.5, 1.5), strict=True):
        before = (kill / name).read_bytes()
        attempt(kill, 9, worse)
        assert (kill / name).read_bytes() == before


@ONE
def test_a_run_that_goes_back_keeps_its_file(tmp_path, path):
    fit(network(), Scores(3, 2, 1), kerchive.Checkpoint(tmp_path / "run", best=path))
    before, first = path.read_bytes(), kerchive.Run(tmp_path / "run").list()[0]
    for epochs, source in (2, first.step), (3, first.url):
        checkpoint = kerchive.Checkpoint(tmp_path / "run", best=path, resume_from=source, keep=None)
        fit(network(), Scores(3, 1.5, 1.5), checkpoint, epochs=epochs)
    assert path.read_bytes() == before
