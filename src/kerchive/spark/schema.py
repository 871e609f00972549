"""Check a DataFrame's columns before any job starts, and select them in a form that Arrow has."""

from typing import Any

from pyspark.ml.linalg import VectorUDT
from pyspark.mllib.linalg import VectorUDT as OldVectorUDT
from pyspark.sql import functions, types

from kerchive.display import printable
from kerchive.errors import UsageError
from kerchive.spark import arrays


def quoted(name: str) -> Any:
    """The column of this very name, in which a dot is a character like any other."""
    return functions.col("`" + name.replace("`", "``") + "`")


def type_of(frame: Any, name: str, parameter: str) -> Any:
    if name not in frame.columns:
        raise UsageError(
            f"{parameter} names the column {printable(name)!r}, but the DataFrame has: "
            f"{printable(', '.join(frame.columns), 600)}."
        )
    return frame.schema[name].dataType


def _wrong_type(name: str, kind: Any, parameter: str, wanted: str) -> UsageError:
    return UsageError(
        f"The column {printable(name)!r} in {parameter} is of type {kind.simpleString()}. "
        f"Convert it to {wanted}."
    )


def scalar(frame: Any, name: str, parameter: str) -> Any:
    """A column of single numbers, as doubles."""
    kind = type_of(frame, name, parameter)
    if not isinstance(kind, types.NumericType | types.BooleanType):
        raise _wrong_type(name, kind, parameter, "numbers or booleans")
    return quoted(name).cast("double")


def values(frame: Any, name: str, parameter: str, *, may_be_text: bool) -> Any:
    """A column of features or labels."""
    kind = inner = type_of(frame, name, parameter)
    if isinstance(kind, VectorUDT | OldVectorUDT):
        return functions.unwrap_udt(quoted(name))
    if may_be_text and isinstance(kind, types.StringType | types.BinaryType):
        return quoted(name)
    as_doubles = "double"
    while isinstance(inner, types.ArrayType):
        inner, as_doubles = inner.elementType, f"array<{as_doubles}>"
    if not isinstance(inner, types.NumericType | types.BooleanType):
        raise _wrong_type(name, kind, parameter, "numbers, arrays of numbers, or vectors")
    return quoted(name).cast(as_doubles) if isinstance(inner, types.DecimalType) else quoted(name)


def without_nulls(column: Any, kind: Any, name: str) -> Any:
    """The column, which fails the job at a null in it or in its arrays."""

    def has_null(part: Any, kind: Any) -> Any:
        if not isinstance(kind, types.ArrayType):
            return part.isNull()
        return part.isNull() | functions.exists(part, lambda x: has_null(x, kind.elementType))

    failure = functions.raise_error(functions.lit(str(arrays.nulls_error(name))))
    return functions.when(has_null(column, kind), failure).otherwise(column)


def is_array(frame: Any, name: str) -> bool:
    return isinstance(frame.schema[name].dataType, types.ArrayType)
