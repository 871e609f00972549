"""Ways in which HDF5 can take a tensor's bytes from somewhere else."""

import shutil

import h5py

import crafting

KERNEL = "kerchive/tensors/head/kernel"


def _virtual(file, other, value):
    layout = h5py.VirtualLayout(value.shape, value.dtype)
    layout[:] = h5py.VirtualSource(other, KERNEL, value.shape)
    file.create_virtual_dataset(KERNEL, layout)


def _soft_group(file, other, value):
    file[KERNEL] = value
    file.move("kerchive/tensors/head", "elsewhere")
    file["kerchive/tensors/head"] = h5py.SoftLink("/elsewhere")


KINDS = {
    "soft link": lambda f, other, value: f.update({"x": value, KERNEL: h5py.SoftLink("/x")}),
    "soft group": _soft_group,
    "external link": lambda f, other, _: f.update({KERNEL: h5py.ExternalLink(other, KERNEL)}),
    "external storage": lambda f, other, value: f.create_dataset(
        KERNEL,
        value.shape,
        value.dtype,
        external=[(other, crafting.offset_of(other, KERNEL), value.nbytes)],
    ),
    "virtual": _virtual,
    "filter": lambda f, _, value: f.create_dataset(KERNEL, data=value, compression="lzf"),
}


def redirect_kernel(file, kind):
    """Replace the tensor head/kernel by one of `KINDS`, which gives the same values."""
    other = shutil.copyfile(file, file.with_name("other.h5"))
    with h5py.File(file, "r+") as opened:
        value = opened[KERNEL][()]
        del opened[KERNEL]
        KINDS[kind](opened, str(other), value)
