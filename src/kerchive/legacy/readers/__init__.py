"""Other tools' files as plain data, read without Keras or TensorFlow and without running anything.

Each reader gives a `KerasContent`: a config, and weights in one of three layouts, which
`legacy/binding/` knows. `groups` are lists by layer, as in classic HDF5 and TensorFlow.js. A `tree`
follows attributes, as in `.keras`. `tracked` is a TensorFlow checkpoint's graph of objects.

`keras_files.py` knows a file by its first bytes, `folders.py` finds a model of several files, and
`pickles.py` takes one out of a pickle. Add a new reader to the fuzzer in `legacy.mutating`.
"""
