"""The abstract adapters that `keras2/` and `keras3/` implement."""
