"""Print this Python's instruction set and its bytecode of our functions. It runs on Python 2.7."""

import base64
import dis
import json
import marshal
import sys

import functions

sources = dict(functions.READABLE)
sources.update(functions.OF_PYTHON_3 if sys.version_info.major > 2 else functions.OF_PYTHON_2)
sources.update((name, pair[0]) for name, pair in functions.UNREADABLE.items())
code = {}
for name, source in sources.items():
    code[name] = base64.b64encode(marshal.dumps(functions.function(source, {}).__code__)).decode()

gaps = getattr(dis, "_inline_cache_entries", {})
gaps = dict(zip(dis.opname, gaps)) if isinstance(gaps, list) else gaps  # noqa: B905
opcodes = [(number, name, gaps.get(name, 0)) for name, number in dis.opmap.items()]
json.dump({"opcodes": sorted(opcodes), "code": code}, sys.stdout)
