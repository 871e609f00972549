"""Which way a metric is better, where only its name is known."""

import pytest

import kerchive
from kerchive import Keep, Run

VALUES = {1: 0.5, 2: 0.1, 3: 0.9, 4: 0.6}
LOWER = """
    loss val_accuracy_head_loss dice_loss val_iou_mae error_rate val_loss_total RootMeanSquaredError
    valMSE kl_divergence sparse_categorical_crossentropy auc_head_hinge_2 val/loss
    jaccard_distance iou_cost accuracy_penalty
"""
HIGHER = """
    val_terrain_accuracy val_error_head_accuracy val_loss_head_auc top_k_categorical_accuracy auc_1
    MeanIoU mean_io_u valAUC F1Score f1_macro recall_at_5 acc_top1 val_glossary_precision r2_score
"""
IN_DOUBT = """
    val_terrain val_error_head_bleu accuracy_head_spread acceleration cherry glossiness neg_loss
    accuracy_drop loss_scale brier_score learning_rate loss_dice crps_score
"""


def filled(folder, model, name, keep):
    run = Run(folder, keep=keep)
    for step, value in VALUES.items():
        run.save(step, model, metrics={name: value}, durable=False)
    return run


@pytest.mark.parametrize(
    ("name", "best"), [*((n, 2) for n in LOWER.split()), *((n, 3) for n in HIGHER.split())]
)
def test_the_last_word_of_the_name_decides(model, tmp_path, name, best):
    run = filled(tmp_path, model, name, Keep(best=1, monitor=name))
    assert run.steps() == [best, 4]
    assert Run(tmp_path).best(name).step == best


@pytest.mark.parametrize("name", IN_DOUBT.split())
def test_doubt_raises_before_anything_is_pruned(model, tmp_path, name):
    run, keep = filled(tmp_path, model, name, None), Keep(best=1, monitor=name)
    for action in (
        lambda: Run(tmp_path, keep=keep).save(5, model, metrics={name: 0.2}),
        lambda: run.prune(keep),
        lambda: run.best(name),
    ):
        with pytest.raises(kerchive.UsageError, match="better when low or when high"):
            action()
    assert run.steps() == [1, 2, 3, 4]


def test_a_reader_goes_by_the_mode_that_the_run_was_given(model, tmp_path):
    filled(tmp_path, model, "loss", Keep(last=4, best=1, monitor="loss", mode="max"))
    reader = Run(tmp_path)
    assert (reader.best("loss").step, reader.best("loss", "min").step) == (3, 2)
    reader.prune(Keep(best=1, monitor="loss"))
    assert reader.steps() == [3, 4]
