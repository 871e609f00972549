"""The table of layers and tensors that `inspect` prints."""

from collections.abc import Mapping

from kerchive.cli import output, tree
from kerchive.cli.folding import Repeats
from kerchive.cli.output import Cell
from kerchive.cli.tree import Node
from kerchive.display import counted, natural, size
from kerchive.formats.statistics import TensorStats
from kerchive.tools.outline import Outline, is_statistic

# With the facts above it, this is about two screens of 24 lines.
_ROWS = 34
# How many of a long list of siblings that do not repeat are shown, at its start and at its end.
_FIRST, _LAST = 20, 6


def _shortened(nodes: list[Node]) -> list[Node]:
    if len(nodes) <= _FIRST + _LAST + 2:
        return nodes
    rest = nodes[_FIRST:-_LAST]
    return [*nodes[:_FIRST], Node("(not shown)", members=rest), *nodes[-_LAST:]]


class ModelTree:
    """A file's layers and weights as a tree, and then its other tensors.

    `chosen` are the paths of the layers and tensors to show, or None for all.
    """

    def __init__(
        self,
        outline: Outline,
        stats: Mapping[str, TensorStats],
        chosen: set[str] | None,
    ) -> None:
        self._outline, self._stats, self._chosen = outline, stats, chosen
        tensors = [path for path in outline.tensors if chosen is None or path in chosen]
        owned = [path for path in tensors if path in outline.owners]
        loose = [path for path in tensors if path in outline.weights and path not in outline.owners]
        wanted = {outline.owners[path].path for path in owned}
        wanted |= {path for path in outline.layers if chosen is None or path in chosen}
        for path in list(wanted):
            while path:
                wanted.add(path := outline.parent(path))
        layers = sorted(outline.layers.values(), key=lambda layer: layer.cls != "InputLayer")
        self._root = tree.grow(
            ((outline.layer_names[x.path], x) for x in layers if x.path in wanted),
            ((outline.names[p], p) for p in owned + sorted(loose, key=natural)),
        )
        self._root.name = (self._root.layer.name or "model") if self._root.layer else ""
        self._others: dict[str, list[str]] = {}
        for path in tensors:
            if path not in outline.owners and path not in outline.weights:
                self._others.setdefault(path.partition("/")[0], []).append(path)

    def show(self, depth: int | None, *, whole: bool, with_state: bool) -> None:
        """Print `depth` levels, or else the `whole` tree, or else as much as suits a screen."""
        shown = tree.rows(self._root, lambda *_: True)
        if depth is not None:
            shown = self._to_depth(depth)
        elif not whole and len(shown) > _ROWS:
            shown = self._at_a_glance()
        is_cut = tree.is_cut(shown)
        if self._root.layer is None:
            shown = [(node, level - 1) for node, level in shown[1:]]
        rows = [self._row(node, "  " * level) for node, level in shown]
        for group, tensors in self._others.items():
            if with_state or not shown:
                rows += (self._row(Node(self._outline.name_of(p), path=p), "") for p in tensors)
            else:
                rows.append([(group, "bold"), counted(len(tensors), "tensor"), self._size(tensors)])
        header = ["Name", "Type", "Size", "Range"] if self._stats else ["Name", "Type", "Size"]
        output.table(header, rows, "  >>"[: len(header)])
        outline = self._outline
        values = f", with {outline.count(outline.weights):,} values in the weights"
        total = counted(len(outline.tensors), "tensor")
        if self._chosen is None:
            output.line(f"{total}{values * bool(outline.weights)}.")
        else:
            matched = len(self._chosen.intersection(outline.tensors))
            output.line(f"{matched:,} of {total} match, and the sizes count those alone.")
        if any(node.repeats > 1 for node, _ in shown):
            output.line('"N x" folds N blocks that the file describes alike, and shows the first.')
        if is_cut:
            output.line("To open rows up, use --depth N, --only GLOB or --all.")

    def _to_depth(self, depth: int) -> list[tuple[Node, int]]:
        """Levels count from the model, or from what was chosen."""
        shown, pending = [], [(self._root, 0, 0)]
        while pending:
            node, level, below = pending.pop()
            shown.append((node, level))
            if below < depth:
                below += self._is_chosen(node)
                pending += ((child, level + 1, below) for child in reversed(node.children))
        return shown

    def _is_chosen(self, node: Node) -> bool:
        if self._chosen is None:
            return True
        if node.layer is not None:
            return node.layer.path in self._chosen
        return node is not self._root

    def _at_a_glance(self) -> list[tuple[Node, int]]:
        """Fold what repeats, and open rows while there is room: the upper and larger ones first."""
        repeats = Repeats(self._outline, self._root)
        root = tree.rearranged(self._root, tree.grouped)
        root = tree.rearranged(tree.rearranged(root, repeats.folded), _shortened)
        opened, room = set(), _ROWS - 1
        level, plain = [root], []
        while level:
            below = []
            for node in sorted(level, key=lambda node: -self._bytes(node.paths)):
                is_plain = node is not root and all(x.path is not None for x in node.children)
                if is_plain and self._state(node) != "partly frozen":
                    plain.append(node)
                elif len(node.children) <= room:
                    opened.add(node)
                    room -= len(node.children)
                    below += node.children
            level = below
        # The weights of ordinary layers show for all, or for none.
        if sum(len(node.children) for node in plain) <= room:
            opened.update(plain)
        return tree.rows(root, lambda node, _: node in opened)

    def _bytes(self, tensors: list[str]) -> int:
        return sum(self._outline.tensors[path].nbytes for path in tensors)

    def _size(self, tensors: list[str]) -> str:
        return size(self._bytes(tensors)) if tensors else ""

    def _state(self, node: Node) -> str:
        """Whether all, or some, of the weights that could train are frozen."""
        outline = self._outline
        owned = (p for p in node.paths if p in outline.weights and p in outline.owners)
        trains = {p in outline.trainable for p in owned if not is_statistic(outline.owners[p], p)}
        return "" if False not in trains else "partly frozen" if True in trains else "frozen"

    def _kind(self, node: Node) -> str:
        if node.path is not None:
            info = self._outline.tensors[node.path]
            return f"{info.dtype} {info.shape}"
        if node.layer is not None:
            return node.layer.cls
        block = (node.members or node.children)[: len(node.members or ()) // node.repeats or None]
        if node.repeats > 1 and len(block) == 1:
            return f"{node.repeats} x {self._kind(block[0])}"
        layers = sum(inner.layer is not None for part in block for inner in part.walk())
        tensors = sum(len(part.paths) for part in block)
        kind = counted(layers, "layer") if layers else counted(tensors, "tensor")
        return f"{node.repeats} x {kind}" if node.repeats > 1 else kind

    def _row(self, node: Node, indent: str) -> list[Cell]:
        kind, state = self._kind(node), self._state(node)
        if node.path is None:
            # A layer above what was chosen has other weights too.
            kind += f", {state}" if state and self._is_chosen(node) else ""
            return [(indent + node.label, "bold"), (kind, "cyan"), self._size(node.paths)]
        if state and self._outline.trainable.intersection(self._outline.owners[node.path].tensors):
            kind += f", {state}"
        row: list[Cell] = [indent + node.label, kind, self._size(node.paths)]
        if (found := self._stats.get(node.path)) is not None and found.minimum is not None:
            row.append(f"{found.minimum:.3g} to {found.maximum:.3g}")
        return row
