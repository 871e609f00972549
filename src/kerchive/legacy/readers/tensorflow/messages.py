"""TensorFlow's protocol buffers, with only the fields that we read."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# For each message, its fields as "number name type". A star marks a repeated one, and a map is a
# list of pairs.
_MESSAGES = {
    # The index of a checkpoint.
    "BundleHeader": "1 num_shards int32, 2 endianness int32",
    "BundleEntry": (
        "1 dtype int32, 2 shape Shape, 3 shard_id int32, 4 offset int64, 5 size int64, "
        "6 crc32c fixed32, 7 slices *Slice"
    ),
    "Shape": "2 dim *Dimension",
    "Dimension": "1 size int64",
    "Slice": "1 extent *Extent",
    "Extent": "1 start int64, 2 length int64",
    # A checkpoint's object graph.
    "TrackableGraph": "1 nodes *Trackable",
    "Trackable": "1 children *Edge, 2 attributes *Attribute, 3 slot_variables *Slot",
    "Edge": "1 node_id int32, 2 local_name string",
    "Attribute": "1 name string, 2 full_name string, 3 checkpoint_key string",
    "Slot": "1 original_variable_node_id int32, 2 slot_name string, 3 slot_variable_node_id int32",
    # keras_metadata.pb
    "KerasMetadata": "1 nodes *KerasObject",
    "KerasObject": "2 node_id int32, 5 metadata bytes",
    # saved_model.pb
    "SavedModel": "2 meta_graphs *MetaGraph",
    "MetaGraph": "2 graph_def Graph, 6 asset_file_def *AssetFile, 7 object_graph_def ObjectGraph",
    "AssetFile": "2 filename string",
    "ObjectGraph": "1 nodes *SavedObject, 2 concrete_functions *NamedFunction",
    "SavedObject": (
        "1 children *Edge, 4 user_object UserObject, 5 asset Asset, 6 function Function, "
        "9 constant Constant"
    ),
    "UserObject": "3 metadata bytes",
    "Asset": "1 asset_file_def_index int32",
    "Function": "1 concrete_functions *string",
    "Constant": "1 operation string",
    "NamedFunction": "1 key string, 2 value ConcreteFunction",
    "ConcreteFunction": "2 bound_inputs *int32",
    "Graph": "1 node *Node",
    "Node": "1 name string, 5 attr *NamedAttribute",
    "NamedAttribute": "1 key string, 2 value AttributeValue",
    "AttributeValue": "8 tensor Tensor",
    "Tensor": (
        "1 dtype int32, 2 tensor_shape Shape, 4 tensor_content bytes, 8 string_val *bytes, "
        "10 int64_val *int64"
    ),
}


@functools.cache
def _pool() -> Any:
    """A pool of our own, which cannot clash with TensorFlow's."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="kerchive.proto")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for number, name, kind in map(str.split, fields.split(",")):
            label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            field = described.field.add(name=name, number=int(number), label=label)
            kind = kind.removeprefix("*")
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


@functools.cache
def _class(message: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(message))


def parse(message: str, data: bytes) -> Any:
    """The message of this name that `data` holds."""
    return _class(message).FromString(data)
