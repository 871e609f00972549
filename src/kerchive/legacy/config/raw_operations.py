"""TensorFlow's graph operations, which releases up to 2.3 stored, as calls of its functions."""

import base64
import re
from typing import Any

from kerchive.legacy.config.ir import CallSpec, Operation, Output

_UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsFinite IsInf IsNan "
    "Log Log1p LogicalNot Reciprocal Round Rsqrt Sigmoid Sign Sin Sinh Softplus Sqrt Square Tan "
    "Tanh"
)
_BINARY = (
    "Add Atan2 Equal Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr Maximum Minimum "
    "NotEqual Pow SquaredDifference"
)
_RENAMED = {
    "AddV2": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "RealDiv": "divide",
    "FloorDiv": "floordiv",
    "FloorMod": "floormod",
    "DivNoNan": "divide_no_nan",
}


def _snake(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


# For each: the function, the names of its inputs after the first, and its attributes' names.
_FUNCTIONS: dict[str, tuple[str, str, dict[str, str]]] = {
    **{op: (f"math.{_snake(op)}", "", {}) for op in _UNARY.split()},
    **{op: (f"math.{_snake(op)}", "y", {}) for op in _BINARY.split()},
    **{op: (f"math.{name}", "y", {}) for op, name in _RENAMED.items()},
    **{
        op: (f"math.reduce_{op.lower()}", "axis", {"keep_dims": "keepdims"})
        for op in ("Sum", "Mean", "Max", "Min", "Prod", "All", "Any")
    },
    **{
        op: (f"nn.{_snake(op)}", "", {})
        for op in ("Relu", "Relu6", "Elu", "Selu", "Softsign", "Softmax", "LogSoftmax")
    },
    **{op: (_snake(op), "", {}) for op in ("Identity", "StopGradient", "ZerosLike", "OnesLike")},
    **{op: (op.lower(), "", {}) for op in ("Shape", "Size", "Rank")},
    **dict.fromkeys(
        ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"),
        ("linalg.matmul", "b", {"adj_x": "adjoint_a", "adj_y": "adjoint_b"}),
    ),
    **dict.fromkeys(("Select", "SelectV2"), ("where", "x y", {})),
    **dict.fromkeys(("Pad", "PadV2"), ("pad", "paddings constant_values", {})),
    **{
        op: (f"math.{op.lower()}", "axis", {"output_type": "output_type"})
        for op in ("ArgMax", "ArgMin")
    },
    **{
        op: (f"nn.{_snake(op)}", "", {"block_size": "block_size", "data_format": "data_format"})
        for op in ("DepthToSpace", "SpaceToDepth")
    },
    **{
        op: (
            f"compat.v1.image.{_snake(op)}",
            "size",
            {"align_corners": "align_corners", "half_pixel_centers": "half_pixel_centers"},
        )
        for op in ("ResizeBilinear", "ResizeNearestNeighbor")
    },
    **{op: (f"math.{op.lower()}", "", {}) for op in ("Real", "Imag", "Angle", "Conj")},
    **{op: (f"signal.{op.lower()}", "", {}) for op in ("FFT", "IFFT", "FFT2D", "IFFT2D")},
    **{op: (f"signal.{op.lower()}", "fft_length", {}) for op in ("RFFT", "IRFFT")},
    "Complex": ("dtypes.complex", "imag", {}),
    "ComplexAbs": ("math.abs", "", {}),
    "Atan2": ("math.atan2", "x", {}),
    "Neg": ("math.negative", "", {}),
    "LeakyRelu": ("nn.leaky_relu", "", {"alpha": "alpha"}),
    "BiasAdd": ("nn.bias_add", "bias", {"data_format": "data_format"}),
    "MatMul": ("linalg.matmul", "b", {"transpose_a": "transpose_a", "transpose_b": "transpose_b"}),
    "Cast": ("cast", "", {"DstT": "dtype"}),
    "Reshape": ("reshape", "shape", {}),
    "Transpose": ("transpose", "perm", {}),
    "ExpandDims": ("expand_dims", "axis", {}),
    "Squeeze": ("squeeze", "", {"squeeze_dims": "axis"}),
    "Tile": ("tile", "multiples", {}),
    "Slice": ("slice", "begin size", {}),
    "Fill": ("fill", "value", {}),
    "Range": ("range", "limit delta", {}),
    "BroadcastTo": ("broadcast_to", "shape", {}),
    "GatherV2": ("gather", "indices axis", {"batch_dims": "batch_dims"}),
    "MirrorPad": ("pad", "paddings", {"mode": "mode"}),
    "ReverseV2": ("reverse", "axis", {}),
    "Cumsum": ("math.cumsum", "axis", {"exclusive": "exclusive", "reverse": "reverse"}),
    "ClipByValue": ("clip_by_value", "clip_value_min clip_value_max", {}),
    "OneHot": ("one_hot", "depth on_value off_value", {"axis": "axis"}),
    "Unpack": ("unstack", "", {"num": "num", "axis": "axis"}),
    "SplitV": ("split", "num_or_size_splits axis", {}),
}
_TYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"}


def _attribute(found: dict[str, Any]) -> Any:
    ((kind, value),) = found.items()
    if kind == "list":
        return [_attribute({k: item}) for k, items in value.items() for item in items] or None
    if kind == "type":
        return _TYPES.get(value, value.removeprefix("DT_").lower())
    return base64.b64decode(value).decode() if kind == "s" else int(value) if kind == "i" else value


def _item(sequence: Any, index: int) -> Any:
    if not isinstance(sequence, Output):
        return sequence[index]
    operation = sequence.call.layer
    if isinstance(operation, Operation) and operation.function == "stack":
        return sequence.call.args[0][index]
    return Output(CallSpec(Operation("__operators__.getitem"), [sequence], {"slice_spec": index}))


def _slice_spec(begin: Any, end: Any, strides: Any, masks: dict[str, Any]) -> tuple[Any, ...]:
    spec: list[Any] = []
    for index in range(len(next(part for part in (strides, begin, end) if isinstance(part, list)))):
        flags = {
            name for name, mask in masks.items() if name.endswith("mask") and mask >> index & 1
        }
        if flags & {"ellipsis_mask", "new_axis_mask"}:
            spec.append(... if "ellipsis_mask" in flags else None)
        elif "shrink_axis_mask" in flags:
            spec.append(_item(begin, index))
        else:
            start = None if "begin_mask" in flags else _item(begin, index)
            stop = None if "end_mask" in flags else _item(end, index)
            spec.append(slice(start, stop, _item(strides, index)))
    return tuple(spec)


def call(config: dict[str, Any], tensors: list[Output], name: str) -> CallSpec:
    """The call for one operation. One that has no function here keeps its name, under `raw_ops`."""
    node, inputs = config["node_def"], list[Any](tensors)
    constants = {int(index): value for index, value in (config.get("constants") or {}).items()}
    for index in sorted(constants):
        inputs.insert(index, getattr(constants[index], "tolist", lambda c=constants[index]: c)())
    op, attributes = node["op"], {k: _attribute(v) for k, v in node.get("attr", {}).items()}

    def of(function: str, first: Any, **kwargs: Any) -> CallSpec:
        return CallSpec(Operation(function, name), [first], kwargs)

    if op == "StridedSlice":
        spec = _slice_spec(inputs[1], inputs[2], inputs[3], attributes)
        return of("__operators__.getitem", inputs[0], slice_spec=spec)
    if op == "Pack":
        return of("stack", inputs, axis=attributes.get("axis", 0))
    if op == "ConcatV2":
        return of("concat", inputs[:-1], axis=inputs[-1])
    if op == "AddN":
        return of("math.add_n", inputs)
    if op == "Split":
        return of("split", inputs[1], num_or_size_splits=attributes["num_split"], axis=inputs[0])
    if op not in _FUNCTIONS:
        return of(f"raw_ops.{op}", inputs)
    function, rest, renamed = _FUNCTIONS[op]
    kwargs = {new: attributes[old] for old, new in renamed.items() if old in attributes}
    return of(function, inputs[0], **dict(zip(rest.split(), inputs[1:], strict=False)), **kwargs)
