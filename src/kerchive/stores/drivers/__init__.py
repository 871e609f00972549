"""One module for each kind of store.

A store that has an fsspec driver or a command needs no code. Write a driver where the store can
promise more, such as an atomic replace:

1. Add `<name>.py`, with a `connect(url, options, calls)` that returns a driver and the URL's path.
   Derive the driver from `BucketDriver` if uploads go in parts and one request commits them, as in
   `s3.py`, or from `FolderDriver` if the store renames, as in `hdfs.py`.
2. Make every request through `calls`, which gives it a deadline. Raise Python's own errors, as
   `base.py` says. `stores/remote.py` turns them into ours, without credentials.
3. In `stores/registry.py`, add its schemes to `_DRIVERS`, with a pattern for the class that fsspec
   uses for them. Add an extra of the driver's name to `pyproject.toml`.
4. Add its server to `tests/integration/stores/conftest.py`, so that the contract tests run on it,
   and its promises to `docs/stores.md`.
"""
