"""The examples in the docstrings of `kerchive.spark` run."""

import pytest

import kerchive
import manual

pytestmark = [pytest.mark.cluster, pytest.mark.only("torch")]


def test_the_reference_shows_every_public_name():
    assert sorted(manual.documented("kerchive.spark")) == manual.public(kerchive.spark)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.thorough("torch")] * (name == "KerasEstimator"))
        for name in manual.documented("kerchive.spark")
    ],
)
def test_an_example_gives_what_it_shows(name, spark, tmp_path):
    manual.assert_example_runs(getattr(kerchive.spark, name), tmp_path)
