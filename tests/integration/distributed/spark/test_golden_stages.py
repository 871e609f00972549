"""Pipelines that the release saved go on loading. See golden/write.py."""

import json

import pytest

import kerchive
from golden import V1, V2, assert_close, stages
from zoo.base import values

pytestmark = [pytest.mark.cluster, pytest.mark.only("torch")]


@pytest.fixture(params=[V1 / "spark", V2 / "spark", V2 / "spark-without-code"])
def folder(request, monkeypatch):
    """A folder of stages, with the consent that those with code need."""
    if request.param.name == "spark":
        monkeypatch.setenv("KERCHIVE_RUN_CODE", "1")
    return request.param


def expected_of(folder):
    return json.loads((folder / "fitted.json").read_text())


def assert_is_as_released(stage, folder):
    expected = expected_of(folder)
    assert_close(stage.getHistory(), expected["history"])
    assert_close([w.tolist() for w in values(stage.getModel().weights)], expected["weights"])


def test_a_saved_model_predicts_as_before(spark, folder):
    from pyspark.ml import PipelineModel

    pipeline = PipelineModel.load(str(folder / "model"))
    assert_is_as_released(pipeline.stages[0], folder)
    predictions = stages.predictions_of(pipeline, stages.frame_of(spark))
    assert_close(predictions, expected_of(folder)["predictions"])


def test_a_saved_estimator_fits_as_before(spark, folder, tmp_path):
    from pyspark.ml import Pipeline

    (estimator,) = Pipeline.load(str(folder / "estimator")).getStages()
    assert_is_as_released(estimator.setStore(str(tmp_path)).fit(stages.frame_of(spark)), folder)


@pytest.mark.parametrize("release", [V1, V2], ids=lambda path: path.name)
@pytest.mark.parametrize("kind", ["model", "estimator"])
def test_one_with_code_needs_consent(spark, release, kind):
    from pyspark.ml import Pipeline, PipelineModel

    with pytest.raises(kerchive.TrustError, match="KERCHIVE_RUN_CODE=1"):
        (PipelineModel if kind == "model" else Pipeline).load(str(release / "spark" / kind))
