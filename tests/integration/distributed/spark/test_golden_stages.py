"""Pipelines that the release saved go on loading. See golden/write.py."""

import json

import pytest

from golden import V1, assert_close, stages
from zoo.base import values

pytestmark = [pytest.mark.cluster, pytest.mark.only("torch")]
EXPECTED = json.loads((V1 / "spark/fitted.json").read_text())


def assert_is_as_released(stage):
    assert_close(stage.getHistory(), EXPECTED["history"])
    assert_close([w.tolist() for w in values(stage.getModel().weights)], EXPECTED["weights"])


def test_a_saved_model_predicts_as_before(spark):
    from pyspark.ml import PipelineModel

    pipeline = PipelineModel.load(str(V1 / "spark/model"))
    assert_is_as_released(pipeline.stages[0])
    assert_close(stages.predictions_of(pipeline, stages.frame_of(spark)), EXPECTED["predictions"])


def test_a_saved_estimator_fits_as_before(spark, tmp_path):
    from pyspark.ml import Pipeline

    (estimator,) = Pipeline.load(str(V1 / "spark/estimator")).getStages()
    assert_is_as_released(estimator.setStore(str(tmp_path)).fit(stages.frame_of(spark)))
