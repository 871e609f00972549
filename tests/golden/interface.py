"""The public interface as plain data, and what of an earlier one it breaks.

`python -m golden.interface core` prints it, and `spark` and `ecosystem` the parts that need other
packages. The listings in v2/ were printed with the released source, and cut down to what its manual
shows. Change one only for a break that has its upgrade step in CHANGELOG.md.
"""

import contextlib
import dataclasses
import inspect
import json
import runpy
import sys
from unittest import mock

import click

import flavours
import kerchive
from golden import V2

# Special methods that a user's `with`, `for`, `len`, `[]` and `if` call.
PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__len__", "__getitem__", "__bool__")
REQUIRED = "required"


def spelled(default):
    """A default as text that a new field of its class, or its address, does not change."""
    if default is inspect.Parameter.empty:
        return REQUIRED
    if dataclasses.is_dataclass(default):
        given = {field: getattr(default, field.name) for field in dataclasses.fields(default)}
        parts = (f"{f.name}={value!r}" for f, value in given.items() if value != f.default)
        return f"{type(default).__name__}({', '.join(parts)})"
    return default.__name__ if callable(default) else repr(default)


def parameters_of(function, *, skip=0):
    found = list(inspect.signature(function).parameters.values())[skip:]
    return [[p.name, p.kind.name.lower(), spelled(p.default)] for p in found]


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "kerchive"


def of_class(name, cls):
    entry = {"kind": "class"}
    if is_ours(cls.__init__):
        entry["parameters"] = parameters_of(cls.__init__, skip=1)
    if dataclasses.is_dataclass(cls):
        entry["fields"] = [field.name for field in dataclasses.fields(cls)]
    if issubclass(cls, BaseException):
        entry["bases"] = [base.__name__ for base in cls.__mro__[1:-1]]
    yield name, entry
    for member in sorted({key for base in filter(is_ours, cls.__mro__) for key in vars(base)}):
        if member.startswith("_") and member not in PROTOCOLS:
            continue
        raw, found = inspect.getattr_static(cls, member), getattr(cls, member)
        if inspect.isroutine(found) and callable(found):
            # Without `self`, whose name no caller uses.
            parameters = parameters_of(found, skip=inspect.isfunction(raw))
            kind = "method" if inspect.isfunction(raw) else "method of the class"
            yield f"{name}.{member}", {"kind": kind, "parameters": parameters}
        elif hasattr(raw, "__get__"):
            yield f"{name}.{member}", {"kind": "property"}


def of_module(module):
    own = [key for key, value in vars(module).items() if is_ours(value) and key[0] != "_"]
    for key in getattr(module, "__all__", own):
        name, value = f"{module.__name__}.{key}", getattr(module, key)
        if inspect.isclass(value):
            yield from of_class(name, value)
        elif callable(value):
            yield name, {"kind": "function", "parameters": parameters_of(value)}
        else:
            yield name, {"kind": type(value).__name__}


def of_command(name, command):
    """Its arguments count as positional parameters, and each spelling of a flag as a keyword."""
    parameters = []
    for info in command["params"]:
        is_repeated = info["multiple"] or info["nargs"] == -1
        default = REQUIRED if info["required"] else repr(info["default"] or None)
        if info["param_type_name"] == "argument":
            # Its name is never typed.
            position = sum(kind.startswith("positional") for _, kind, _ in parameters)
            parameters.append([f"#{position}", "positional" + "s" * is_repeated, default])
            continue
        kind = "flag" if info["is_flag"] else "option" + "s" * is_repeated
        parameters += ([flag, kind, default] for flag in info["opts"] + info["secondary_opts"])
        for choice in info["type"].get("choices", ()):
            yield f"{name} {info['opts'][0]} {choice}", {"kind": "choice"}
    yield name, {"kind": "command", "parameters": parameters}
    for key, child in command.get("commands", {}).items():
        yield from of_command(f"{name} {key}", child)


def command_line():
    """The command that `python -m kerchive` runs, wherever in the package it is."""
    with (
        mock.patch.object(click.Command, "main", autospec=True, return_value=0) as main,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("kerchive", run_name="__main__")
    command = main.call_args.args[0]
    return click.Context(command, **command.context_settings).to_info_dict()["command"]


def core():
    yield from of_module(kerchive)
    yield from of_command("$ kerchive", command_line())


def spark():
    yield from of_module(kerchive.spark)
    for stage in kerchive.spark.KerasEstimator(), kerchive.spark.KerasModel():
        for param in stage.params:
            name = f"kerchive.spark.{type(stage).__name__}.{param.name}"
            yield name, {"kind": "param", "default": repr(stage.getOrDefault(param))}


def ecosystem():
    yield from of_module(kerchive.mlflow)
    yield from of_module(kerchive.ray)


def _broken_parameters(old, new):
    def in_order(parameters):
        return [name for name, kind, _ in parameters if "positional" in kind]

    if in_order(new)[: len(in_order(old))] != in_order(old):
        yield f"took {in_order(old)} by position, and takes {in_order(new)}"
    now = {name: rest for name, *rest in new}
    for name, *rest in old:
        if (found := now.pop(name, "gone")) != rest:
            yield f"{name} was {rest}, and is {found}"
    for name, (kind, default) in now.items():
        if default == REQUIRED and not kind.startswith("var_"):
            yield f"{name} is new, and has no default"


def broken(old, new):
    """What was removed or changed from one listing to the next. Additions are allowed."""
    for name, before in old.items():
        if (after := new.get(name)) is None:
            yield f"{name}: is gone"
            continue
        for key, was in before.items():
            now = after.get(key, [])
            if key == "parameters":
                yield from (f"{name}: {why}" for why in _broken_parameters(was, now))
                continue
            is_kept = set(was) <= set(now) if key in ("bases", "fields") else was == now
            if not is_kept:
                yield f"{name}: {key} was {was}, and is {now}"


def broken_since_release(part):
    """What this source breaks of one part of the released interface."""
    released = json.loads((V2 / f"interface-{part}.json").read_text())
    return list(broken(released, json.loads(flavours.run("-m", __name__, part))))


if __name__ == "__main__":
    listing = dict({"core": core, "spark": spark, "ecosystem": ecosystem}[sys.argv[1]]())
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in listing.items())
    print("{", ",\n".join(lines), "}", sep="\n")
