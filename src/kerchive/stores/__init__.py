"""Where bytes live: publish them atomically, read ranges of them, list and delete them."""

from kerchive.stores.base import Address, Location, Reader, Writer
from kerchive.stores.resolve import address, locate

__all__ = ["Address", "Location", "Reader", "Writer", "address", "locate"]
