"""Where bytes live: publish them atomically, read ranges of them, list and delete them."""

from kerchive.stores.base import Address, Location, Reader, Writer
from kerchive.stores.drivers.command import CommandStore
from kerchive.stores.drivers.hadoop import hadoop_store
from kerchive.stores.locating import address, locate, register_store

__all__ = [
    "Address",
    "CommandStore",
    "Location",
    "Reader",
    "Writer",
    "address",
    "hadoop_store",
    "locate",
    "register_store",
]
