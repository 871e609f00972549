import pytest

import flavours


@pytest.fixture(scope="session")
def written_by_tf_keras(tmp_path_factory):
    """The folder of `legacy/sweep.py`. One process writes it all, as TensorFlow starts slowly."""
    found = tmp_path_factory.mktemp("sweep")
    flavours.run("-m", "legacy.sweep", found, flavour="tf_keras")
    return found
