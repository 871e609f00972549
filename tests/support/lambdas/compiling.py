"""Write kerchive's `opcodes.txt` and the tests' `bytecode.json` with real interpreters.

for v in 2.7 3.5 ... 3.14; do micromamba create -p FOLDER/$v -c conda-forge python=$v; done
python tests/support/lambdas/compiling.py FOLDER
"""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

HERE = Path(__file__).resolve().parent
OPCODES = HERE.parents[2] / "src/kerchive/introspection/bytecode/opcodes.txt"
HEADER = (
    "Each Python's instructions, as NAME:NUMBER, and :COUNT if empty entries follow one.\n"
    "tests/support/lambdas/compiling.py writes this file."
)


def main(folder):
    blocks, code = [HEADER], {}
    for home in sorted(folder.iterdir(), key=lambda home: [*map(int, home.name.split("."))]):
        command = [home / "bin/python", "-B", HERE / "dumping.py"]
        found = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        entries = [
            f"{name}:{number}" + (f":{gaps}" if gaps else "")
            for number, name, gaps in found["opcodes"]
            # The others are never marshalled.
            if 0 < number < 256 and not name.startswith("INSTRUMENTED")
        ]
        blocks.append(f"{home.name}\n{textwrap.fill(' '.join(entries), 100)}")
        code[home.name] = found["code"]
    OPCODES.write_text("\n\n".join(blocks) + "\n")
    (HERE / "bytecode.json").write_text(json.dumps(code, indent=0, sort_keys=True) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
