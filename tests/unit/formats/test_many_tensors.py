"""Files of many tensors and groups."""

import h5py
import numpy as np

import kerchive
import without_keras
from kerchive.stores.streams import FOOTER_BYTES


def test_all_of_hdf5s_records_come_before_the_tensors(path, monkeypatch):
    without_keras.let_save_take_any_object(monkeypatch)
    # Each group is come back to after 600 others.
    state = {f"{n % 600}/{n}": np.full(3, n + 1) for n in range(1800)}
    kerchive.save(None, path, state=state, durable=False)
    rest = np.fromfile(path, np.uint8)

    def blank(_, item):
        if isinstance(item, h5py.Dataset):
            rest[item.id.get_offset() :][: item.id.get_storage_size()] = 0

    with h5py.File(path) as file:
        file.visititems(blank)
        # Workers that write parts of one file leave the gaps between their tensors empty.
        assert not rest[file["kerchive/manifest"].id.get_offset() : -FOOTER_BYTES].any()
        for name, array in state.items():
            np.testing.assert_array_equal(file[f"kerchive/tensors/@state/{name}"], array)
