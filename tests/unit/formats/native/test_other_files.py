"""A file that is in none of the model formats gets an error that says what it is."""

import h5py
import numpy as np
import pytest

import kerchive


def test_other_files_are_called_what_they_are(path):
    path.write_text("<html>" * 20)
    with pytest.raises(kerchive.FormatError, match="is an HTML page"):
        kerchive.load(path)
    with h5py.File(path, "w") as file:
        file["readings"] = np.ones((8, 4), "float32")
    with pytest.raises(kerchive.FormatError, match="neither Keras nor kerchive wrote it"):
        kerchive.load(path)
