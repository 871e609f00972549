"""How inspect and diff show many tensors, on safetensors files with dotted names."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerchive
from cli.terminal import as_json, kerchive_
from kerchive.cli import layout

PARTS = "attention.query.weight", "attention.value.weight", "mlp.up.weight", "mlp.up.bias"


def write(path, tensors):
    header, start = {}, 0
    for name, array in sorted(tensors.items()):
        span = [start, start := start + array.nbytes]
        header[name] = {
            "dtype": f"F{8 * array.itemsize}",
            "shape": array.shape,
            "data_offsets": span,
        }
    text = json.dumps(header).encode()
    data = b"".join(array.tobytes() for _, array in sorted(tensors.items()))
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def blocks(count=40):
    names = (f"model.layers.{n}.{part}" for n in range(count) for part in PARTS)
    return {name: np.ones((4, 4), "float32") for name in (*names, "head.weight")}


def rows(*arguments, **options):
    lines = kerchive_(*arguments, **options).stdout.splitlines()
    assert max(map(len, lines)) <= 80
    return [" ".join(line.split()) for line in lines]


def test_blocks_fold_only_where_shapes_and_dtypes_repeat(tmp_path):
    tensors = blocks()
    tensors["model.layers.7.mlp.up.bias"] = np.ones((2, 8), "float32")
    tensors["model.layers.20.mlp.up.bias"] = np.ones((4, 4), "float16")
    shown = rows("inspect", write(tmp_path / "m", tensors))
    spans = [row.split()[0] for row in shown if re.match(r"[\d.]+ (\d+ x )?4 tensors", row)]
    assert spans == ["0..6", "7", "8..19", "20", "21..39"]
    assert len(shown) < 50 and "--depth N" in shown[-1]


def test_what_does_not_repeat_is_counted_where_it_is_left_out(tmp_path):
    tensors = {f"w{n}": np.ones(n + 1, "float32") for n in range(100)}
    shown = rows("inspect", write(tmp_path / "m", tensors))
    assert any(row.startswith("(not shown) 74 tensors") for row in shown)
    assert sum(row.startswith("w") for row in shown) == 26


def test_depth_and_only_open_a_tree_up(tmp_path):
    file = write(tmp_path / "m", blocks())
    assert sum("4 tensors" in row for row in rows("inspect", file, "--depth", 2)) == 40
    assert sum("float32" in row for row in rows("inspect", file, "--only", "layers.3")) == 4
    listed = as_json("inspect", file, "--only", "*.1?.mlp.*", "--only", "head*")["tensors"]
    assert len(listed) == 21


@pytest.mark.parametrize("command", ["inspect", "diff"])
def test_a_glob_that_matches_nothing_is_no_all_clear(tmp_path, command):
    files = [write(tmp_path / "m", blocks(1))] * (1 + (command == "diff"))
    assert "'haed'" in kerchive_(command, *files, "--only", "haed", code=2).stderr


def test_diff_keeps_the_largest_changes_and_those_that_are_not_finite_in_view(tmp_path):
    before = blocks(60)
    after = {name: array * np.float32(1.01) for name, array in before.items()}
    for part in PARTS:
        after[f"model.layers.55.{part}"] = before[f"model.layers.55.{part}"] * 1.5
    after["model.layers.58.mlp.up.bias"][0, 0] = np.nan
    files = write(tmp_path / "a", before), write(tmp_path / "b", after)
    shown = rows("diff", *files, code=1)
    assert {"55 50% 4 tensors changed", "58 not finite 4 tensors changed"} <= set(shown)
    assert "30 more 1% 120 tensors changed" in shown and len(shown) < 50


def test_diff_compares_only_what_is_asked_for(tmp_path):
    before = blocks(2)
    after = before | {"head.weight": before["head.weight"] * 2}
    files = write(tmp_path / "a", before), write(tmp_path / "b", after)
    assert "No differences in 8 tensors." in rows("diff", *files, "--only", "model")
    assert "head.weight 100% 16 of 16 differ, by up to 1" in rows(
        "diff", *files, "--only", "head", code=1
    )


def test_the_norm_counts_the_pieces_before_the_first_difference(tmp_path):
    before = np.ones(9_000_000, "float16")
    after = np.concatenate([before[1:], [np.float16(4)]])
    files = write(tmp_path / "a", {"w": before}), write(tmp_path / "b", {"w": after})
    change = kerchive.diff(*files).changed["w"]
    assert (change.distance, change.norm) == pytest.approx((3, 3000))


NAMES = st.lists(st.text("abc", min_size=1, max_size=9), min_size=1, max_size=12).map("_".join)


@given(st.lists(st.tuples(NAMES, NAMES, st.integers(0, 10**9)), min_size=1, max_size=5))
def test_a_table_fits_its_width_and_breaks_no_word(cells):
    table = [[(str(cell), "") for cell in row] for row in cells]
    lines = ["".join(text for text, _ in line) for line in layout.table(table, "  >", 80)]
    assert max(map(len, lines)) <= 80
    assert re.findall(r"[^\s_]+", " ".join(lines)) == re.findall(r"[a-c\d]+", str(cells))
    assert all(name in " ".join(lines) for name, _, _ in cells if len(name) <= 80)
