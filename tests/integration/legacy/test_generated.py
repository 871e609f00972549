"""A few generated Keras 2 graphs against tf_keras. `make faults` runs 2,000."""

import pytest

import flavours
from legacy import differential
from zoo.base import FLAVOUR

pytestmark = [
    pytest.mark.only("jax", "torch", "tensorflow"),
    pytest.mark.also_needs(flavour="tf_keras"),
]
# JAX and TensorFlow compile each model three times over.
SEEDS = {
    "torch": range(14 if flavours.IS_THOROUGH else 4),
    "jax": range(14, 17),
    "tensorflow": range(17, 20),
}


@pytest.mark.thorough("jax", "tensorflow")
def test_they_predict_evaluate_and_train_alike_also_after_saving(tmp_path):
    seeds = SEEDS[FLAVOUR]
    assert differential.outcomes(tmp_path, seeds) == [differential.RIGHT] * len(seeds)
