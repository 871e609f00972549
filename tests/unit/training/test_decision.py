"""What a `fit` does with the checkpoint that it has found."""

import pytest

from kerchive import MismatchError
from kerchive.training.decision import Decision

EDIT = ("optimizer.learning_rate: 0.1 -> 0.2",)


def decide(**facts):
    usual = {"name": "run", "step": 12, "epoch": 2, "batch": 0, "stored_epochs": 5, "epochs": 5}
    return Decision(**usual | facts)


def warnings_of(decision, *, has_generator=False):
    assert not decision.is_refused
    return decision.warnings(has_generator=has_generator)


def refusal_of(decision, misfit=None):
    assert decision.is_refused
    return str(decision.refusal(misfit))


@pytest.mark.parametrize(
    ("facts", "is_finished"),
    [
        ({}, False),
        ({"epoch": 4, "batch": 9}, False),
        ({"epoch": 5}, True),
        ({"epoch": 5, "epochs": 6}, False),
        ({"was_stopped": True}, True),
        ({"was_stopped": True, "epochs": 6}, False),
        ({"is_followed": True}, True),
    ],
)
def test_an_unedited_script_goes_on_or_has_finished_without_a_word(facts, is_finished):
    decision = decide(**facts)
    assert (decision.is_finished, decision.changes, warnings_of(decision)) == (is_finished, (), [])


def test_going_on_after_an_early_stop_is_not_exact():
    assert "had stopped the run" in decide(was_stopped=True, epochs=6).reasons()[0]
    assert decide().reasons() == []


def test_an_edit_is_refused_with_both_ways_out_unless_it_may_warn():
    text = refusal_of(decide(edits=EDIT, seed_advice="Set a seed."))
    assert all(part in text for part in (*EDIT, "Set a seed.", '="new"', 'pass on_change="warn"'))
    (warning,) = warnings_of(decide(edits=EDIT, is_lenient=True))
    assert EDIT[0] in warning


def test_going_on_is_not_offered_where_the_checkpoint_does_not_fit():
    text = refusal_of(decide(edits=EDIT), MismatchError("A kernel has another shape."))
    assert "another shape" in text and 'pass on_change="warn"' not in text


@pytest.mark.parametrize("facts", [{"epoch": 5}, {"was_stopped": True}, {"is_followed": True}])
def test_a_finished_run_is_never_the_result_of_an_edited_script(facts):
    assert "has finished" in refusal_of(decide(**facts, edits=EDIT, is_lenient=True))


def test_editing_the_callback_that_stopped_a_run_lets_it_go_on():
    decision = decide(was_stopped=True, edits=EDIT, edits_only_callbacks=True, is_lenient=True)
    assert not decision.is_finished and len(warnings_of(decision)) == 1


@pytest.mark.parametrize("facts", [{"epochs": 1}, {"epochs": 2, "batch": 1}])
def test_a_run_past_the_last_epoch_is_refused_or_trains_nothing(facts):
    assert f"fit.epochs: 5 -> {facts['epochs']}" in refusal_of(decide(**facts))
    decision = decide(**facts, is_lenient=True)
    assert decision.is_finished and "lies past the last epoch" in warnings_of(decision)[0]


def test_more_epochs_in_a_phase_that_another_has_followed_are_an_edit():
    assert "later fits" in refusal_of(decide(epoch=5, epochs=6, is_followed=True))


def test_trained_weights_are_given_up_only_for_a_named_checkpoint():
    assert "resume_from=12" in refusal_of(decide(has_other_training=True, is_lenient=True))


def test_a_generators_data_is_in_doubt_only_if_nothing_is_trained():
    assert warnings_of(decide(), has_generator=True) == []
    assert "cannot be compared" in warnings_of(decide(epoch=5), has_generator=True)[0]


def test_a_long_list_of_edits_is_cut_short():
    edits = tuple(f"setting {n}: 0 -> 1" for n in range(25))
    assert "setting 19: 0 -> 1\n  and 5 more\n" in refusal_of(decide(edits=edits))
