"""Upgrades of an older file's records."""

from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import Instance, Made, Record
from kerchive.snapshot.values import Fields, Items, Ref, Value


def mark_unset_as_unknown(manifest: Manifest) -> None:
    """The first release did not record which of its class's attributes an object lacked."""
    for record in manifest.records():
        if not isinstance(record, Instance) or record.way != "attributes":
            continue
        if "parameters" not in record.internals:
            record.internals = record.internals | {"unset": None}


def move_input_specs(manifest: Manifest) -> None:
    """Move a Keras 2 model's input specs from its record to its build settings."""
    records = manifest.records()
    for record in records:
        if not isinstance(record, Instance) or record.place is None:
            continue
        nest = record.internals.pop("inputs_spec", None)
        build = getattr(manifest.state.layers.get(record.place), "build", None)
        if nest is not None and isinstance(build, Fields):
            specs: list[Value] = []
            structure = _take_specs(nest, records, specs)
            if structure is not None:
                build.items |= {"input_specs": Items("list", specs), "input_structure": structure}


def _take_specs(nest: Value, records: list[Record], specs: list[Value]) -> Value:
    """Add each spec's arguments to `specs`, in TensorFlow's order. Returns the nest of zeros."""
    if isinstance(nest, Fields):
        return Fields({k: _take_specs(nest.items[k], records, specs) for k in sorted(nest.items)})
    if isinstance(nest, Items):
        return Items(nest.kind, [_take_specs(item, records, specs) for item in nest.items])
    made = records[nest.id] if isinstance(nest, Ref) else None
    if not isinstance(made, Made) or made.maker != "tf.tensor_spec":
        return None
    specs.append(Items("tuple", made.args))
    return 0
