"""Detection says what a source is, by its content."""

import contextlib
import io
import json
import shutil
import zipfile

import h5py
import numpy as np
import pytest

import kerchive
from kerchive import registry
from kerchive.detect import NotAFile, detect
from places import GOLDEN_MODELS, OLD_FILES

NATIVE_FILE = min(GOLDEN_MODELS.rglob("*.h5"))


def safetensors_with_header_of(length):
    entry = {"w": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}
    return length.to_bytes(8, "little") + json.dumps(entry).encode().ljust(length) + b"\x01\x02"


@pytest.mark.parametrize(
    ("source", "format"),
    [
        (NATIVE_FILE, "kerchive"),
        (OLD_FILES / "tf28_adam.h5", "classic Keras HDF5"),
        (OLD_FILES / "tf215_adam_zip.keras", "Keras archive"),
    ],
)
def test_a_file_is_known_under_any_name_and_as_a_stream(tmp_path, source, format):
    misnamed = shutil.copy(source, tmp_path / "model.safetensors")
    for given in (misnamed, io.BytesIO(source.read_bytes())):
        with contextlib.closing(detect(given, None)) as file:
            assert file.format == format


@pytest.mark.parametrize(
    "length", [ord("{"), 0x7B20, 0x0280, 0x8B1F], ids=["JSON", "spaced JSON", "pickle", "gzip"]
)
def test_safetensors_may_begin_like_something_else(length):
    archive = kerchive.open(io.BytesIO(safetensors_with_header_of(length)))
    assert archive.format == "safetensors"
    np.testing.assert_array_equal(archive.tensors["w"], [1, 2])


def safetensors_of(kind, content, **others):
    entry = {"w": {"dtype": kind, "shape": [len(content)], "data_offsets": [0, len(content)]}}
    header = json.dumps(entry | others).encode()
    return io.BytesIO(len(header).to_bytes(8, "little") + header + content)


@pytest.mark.parametrize(
    ("kind", "two"), [("U8", 2), ("F8_E4M3FNUZ", 0x48), ("F8_E5M2FNUZ", 0x44), ("F8_E8M0", 128)]
)
def test_safetensors_may_have_null_metadata_and_newer_types(kind, two):
    if kind == "F8_E8M0":
        pytest.importorskip("ml_dtypes", "0.5")
    archive = kerchive.open(safetensors_of(kind, bytes([two]), __metadata__=None))
    assert archive.tensors["w"].astype("float32").tolist() == [2]


def test_a_type_of_safetensors_that_we_lack_is_not_called_damage():
    with pytest.raises(kerchive.FormatError, match="has the type F4") as caught:
        kerchive.open(safetensors_of("F4", b"1"))
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("block", [512, 1024, 2048, 1 << 20])
def test_hdf5_may_follow_a_users_block(tmp_path, block):
    original = OLD_FILES / "tf28_adam.h5"
    with h5py.File(original) as old, h5py.File(tmp_path / "a", "w", userblock_size=block) as new:
        new.attrs.update(old.attrs)
        for name in old:
            old.copy(name, new)
    assert not kerchive.diff(tmp_path / "a", original)


def test_a_small_archive_with_millions_of_values_is_refused_unparsed(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", f"[{'[],' * 1_000_000}[]]")
        for name in ("metadata.json", "model.weights.h5"):
            archive.writestr(name, "{}")
    with pytest.raises(kerchive.LimitError, match="values"):
        kerchive.open(path)


def test_an_unzipped_archive_is_one_file(tmp_path):
    zipfile.ZipFile(OLD_FILES / "tf215_adam_zip.keras").extractall(tmp_path)
    assert detect(tmp_path, None).format == "Keras archive"
    assert not kerchive.diff(tmp_path, OLD_FILES / "tf215_adam_zip.keras")


def test_a_saved_model_without_its_variables_is_refused(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    for read in (kerchive.open, kerchive.verify):
        with pytest.raises(kerchive.FormatError, match=r"variables/variables\.index is missing"):
            read(tmp_path)


@pytest.mark.parametrize(("name", "why"), [("", "is a folder"), ("absent.h5", "no file at")])
def test_what_is_no_file_is_a_value_with_the_reason(tmp_path, name, why):
    found = detect(tmp_path / name, None)
    assert isinstance(found, NotAFile) and why in str(found.error)


@pytest.mark.parametrize("length", [0, 3, 8, 100])
def test_a_native_file_that_was_cut_short_is_damaged_and_not_unknown(length):
    with pytest.raises(kerchive.CorruptError, match=r"empty|truncated"):
        detect(io.BytesIO(NATIVE_FILE.read_bytes()[:length]), None)


@pytest.mark.parametrize(
    ("filename", "given", "format"),
    [
        ("model.h5", None, "kerchive"),
        ("model", None, "kerchive"),
        ("MODEL.WEIGHTS.H5", None, "weights"),
        ("model.keras", None, "keras"),
        ("model.keras", "safetensors", "safetensors"),
        ("serving/1", "saved_model", "saved_model"),
    ],
)
def test_the_format_to_write_is_the_one_named_or_else_the_extensions(filename, given, format):
    assert registry.for_target(filename, given).name == format


def test_an_unknown_format_is_refused_with_the_list(model, path):
    with pytest.raises(kerchive.UsageError, match="kerchive, keras, weights, safetensors, saved_"):
        kerchive.save(model, path, format="coreml")
    assert not path.exists()
