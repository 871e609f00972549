"""A SavedModel on a store that cannot swap folders."""

import uuid

import fsspec
import pytest

import kerchive
from zoo.base import mlp


@pytest.mark.only("tf_keras")
@pytest.mark.filterwarnings("ignore::kerchive.FormatWarning")
def test_a_whole_one_is_never_replaced_but_the_rest_of_a_failed_save_is():
    store, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4()}/1"
    store.pipe(f"{url}/variables/stale", b"from a save that was killed")
    kerchive.save(mlp(), url, format="saved_model")
    before = store.cat(store.find(url))
    assert not store.exists(f"{url}/variables/stale")
    with pytest.raises(kerchive.ExistsError, match="Save to a new folder"):
        kerchive.save(mlp(), url, format="saved_model")
    assert store.cat(store.find(url)) == before
