"""One of two workers. It writes what it saw to a file, for the test to judge."""

import importlib
import os
import sys
from pathlib import Path

from cluster.joining import join

if __name__ == "__main__":
    phase, layout, folder, rank, *ports = sys.argv[1:]
    os.chdir(Path(folder, rank))
    scope = join(int(rank), ports, layout)
    getattr(importlib.import_module("cluster.jobs").Job(int(rank), layout, scope), phase)()
