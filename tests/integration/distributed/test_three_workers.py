"""With three workers, a sum of gradients depends on the order in which they are packed."""

import pytest

import flavours

pytestmark = [pytest.mark.cluster, pytest.mark.only("torch")]


def test_they_resume_bit_for_bit_in_each_phase(tmp_path):
    whole, resumed = map(str.split, flavours.run("-m", "cluster.three", tmp_path).splitlines())
    assert resumed == [whole[0], "True"]
