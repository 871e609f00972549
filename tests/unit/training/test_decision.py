"""What a `fit` does with the checkpoint that it has found."""

import pytest

from kerchive import MismatchError
from kerchive.training.decision import Decision

EDIT = ("optimizer.learning_rate: 0.1 -> 0.2",)


def decide(**facts):
    return Decision(
        **{"name": "run", "epoch": 2, "batch": 0, "stored_epochs": 5, "epochs": 5} | facts
    )


def warnings_of(decision, *, has_trained_further=False, has_generator=False):
    return decision.check(has_trained_further=has_trained_further, has_generator=has_generator)


@pytest.mark.parametrize(
    ("facts", "is_finished"),
    [
        ({}, False),
        ({"epoch": 4, "batch": 9}, False),
        ({"epoch": 5}, True),
        ({"epoch": 5, "epochs": 6}, False),
        ({"was_stopped": True}, True),
        ({"was_stopped": True, "epochs": 6}, False),
    ],
)
def test_an_unedited_script_goes_on_or_has_finished_without_a_word(facts, is_finished):
    decision = decide(**facts, is_strict=True)
    assert (decision.is_finished, decision.changes, warnings_of(decision)) == (is_finished, (), [])


def test_going_on_after_an_early_stop_is_not_exact():
    assert "had stopped the run" in decide(was_stopped=True, epochs=6).reasons()[0]
    assert decide().reasons() == []


def test_an_edit_warns_unless_it_is_refused():
    (warning,) = warnings_of(decide(edits=EDIT))
    assert EDIT[0] in warning
    with pytest.raises(MismatchError, match='on_change="error"'):
        warnings_of(decide(edits=EDIT, is_strict=True))


@pytest.mark.parametrize("facts", [{"epoch": 5}, {"was_stopped": True}])
def test_a_finished_run_is_never_the_result_of_an_edited_script(facts):
    with pytest.raises(MismatchError, match=r"(?s)has finished.*0\.1 -> 0\.2"):
        warnings_of(decide(**facts, edits=EDIT))


def test_editing_the_callback_that_stopped_a_run_lets_it_go_on():
    decision = decide(was_stopped=True, edits=EDIT, edits_only_callbacks=True)
    assert not decision.is_finished and len(warnings_of(decision)) == 1


@pytest.mark.parametrize("facts", [{"epochs": 1}, {"epochs": 2, "batch": 1}])
def test_a_run_past_the_last_epoch_trains_nothing_and_says_so(facts):
    decision = decide(**facts)
    assert decision.is_finished and decision.changes == (f"fit.epochs: 5 -> {facts['epochs']}",)
    assert "lies past the last epoch" in warnings_of(decision)[0]


def test_a_model_that_is_ahead_is_not_taken_back_in_silence():
    assert "trained further" in warnings_of(decide(), has_trained_further=True)[0]
    with pytest.raises(MismatchError, match="Nothing was changed"):
        warnings_of(decide(is_strict=True), has_trained_further=True)


def test_a_generators_data_is_in_doubt_only_if_nothing_is_trained():
    assert warnings_of(decide(), has_generator=True) == []
    assert "cannot be compared" in warnings_of(decide(epoch=5), has_generator=True)[0]


def test_a_long_list_of_edits_is_cut_short():
    edits = tuple(f"setting {n}: 0 -> 1" for n in range(25))
    assert warnings_of(decide(edits=edits))[0].endswith("setting 19: 0 -> 1\n  and 5 more")
