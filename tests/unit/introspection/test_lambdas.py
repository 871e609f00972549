"""Telling whether a Lambda's marshalled code is this Python's."""

import base64
import marshal

import pytest

from kerchive.introspection import lambdas

RAW = marshal.dumps((lambda x: x.sum() * 2).__code__)
# `lambda x: x` up to Python 3.10: six numbers, and then LOAD_FAST and RETURN_VALUE.
OLDER = b"\xe3" + bytes(6 * 4) + b"s\x04\x00\x00\x00|\x00S\x00"


@pytest.mark.parametrize(
    "function", [lambda x: x, lambda x: [v + x for v in x], (lambda n: lambda x: len(x) + n)(1)]
)
def test_this_pythons_code_is_known(function):
    assert lambdas.is_of_this_python(marshal.dumps(function.__code__))


@pytest.mark.parametrize("raw", [b"", OLDER, marshal.dumps("text"), RAW[:30]])
def test_other_bytes_are_not(raw):
    assert not lambdas.is_of_this_python(raw)


def test_code_with_other_gaps_behind_its_instructions_is_not():
    code = marshal.loads(RAW).co_code
    pairs = [code[at : at + 2] for at in range(0, len(code), 2)]
    moved = b"".join(sorted(pairs, key=lambda pair: pair == bytes(2)))
    assert moved != code
    assert not lambdas.is_of_this_python(RAW.replace(code, moved))


def test_text_is_decoded_from_base64_or_not_at_all():
    assert lambdas.decoded(base64.encodebytes(RAW).decode()) == RAW
    assert lambdas.decoded("\xe3 raw") == b""
    assert lambdas.decoded("abc") == b""
