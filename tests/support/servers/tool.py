"""A store's command-line tool, which keeps `tool:///folder/name` at `/folder/name`.

Each call is added to the file TOOL_LOG. TOOL_FAULT is "verb:which calls:what goes wrong".
"""

import os
import sys


def fault_for(verb):
    if "TOOL_LOG" not in os.environ:
        return None
    with open(os.environ["TOOL_LOG"], "a+") as log:
        print(verb, file=log)
        log.seek(0)
        count = log.read().split().count(verb)
    faulty, calls, fault = os.environ.get("TOOL_FAULT", "::").split(":")
    return fault if verb == faulty and (calls == "all" or str(count) in calls) else None


def go_wrong(fault):
    import signal  # Here, since it would double the time that each call takes.

    if fault in ("SIGKILL", "SIGINT"):
        os.kill(os.getppid(), getattr(signal, fault))
    if fault in ("SIGINT", "hang"):
        signal.pause()
    sys.exit(fault)


def main(verb, *arguments):
    source, *rest = (argument.removeprefix("tool://") for argument in arguments)
    if (fault := fault_for(verb)) == "CRLF":
        fault = sys.stdout.reconfigure(newline="\r\n")
    if verb == "get" and os.path.isdir(source):
        os.mkdir(rest[0])
        go_wrong("hang")  # As a copy of a large folder would seem to.
    if verb in ("get", "put"):
        with open(source, "rb") as reader, open(rest[0], "xb") as writer:
            writer.write(reader.read(99))
            while not fault and (chunk := reader.read(1 << 20)):
                writer.write(chunk)
    if fault:
        go_wrong(fault)
    if verb == "move":
        os.link(source, rest[0])
    if verb in ("move", "delete"):
        os.unlink(source)
    elif verb == "replace":
        os.replace(source, rest[0])
    elif verb == "mkdir":
        os.makedirs(source, exist_ok=True)
    elif verb == "list":
        for entry in os.scandir(source):
            print(entry.name + "/" * entry.is_dir())


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"tool: {error.filename}: {error.strerror}")
