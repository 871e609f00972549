"""Files that are not Keras models, or not whole ones, are refused by name."""

import io
import zipfile

import h5py
import numpy as np
import pytest

import kerchive
from legacy.handmade import layer, write


def zipped(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git-LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"", "is empty"),
        (b"\x80\x04K\x01.", "pickle"),
        (b'{"class_name": "Sequential"}', "without weights"),
        (zipped(notes="hello"), "zip archive, but not a Keras model"),
        (zipped(notes="hello")[:40], "truncated"),
        (b"plain words", "not a model file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named(path, content, words):
    path.write_bytes(content)
    for source in (path, io.BytesIO(content)):
        with pytest.raises(kerchive.FormatError, match=words):
            kerchive.load(source)


def test_other_hdf5_truncation_and_links_are_refused(path, tmp_path):
    with h5py.File(other := tmp_path / "other.h5", "w") as file:
        file["temperatures"] = np.ones((4, 2), "float32")
    with pytest.raises(kerchive.FormatError, match="It holds: temperatures"):
        kerchive.load(other)
    config = [layer("Dense", "a", output_dim=2, bias=False, batch_input_shape=[None, 4])]
    write(path, config, {"a": {"W": h5py.ExternalLink(other, "temperatures")}})
    with pytest.raises(kerchive.FormatError, match="external link"):
        kerchive.load(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(kerchive.CorruptError, match="truncated"):
        kerchive.load(path)
