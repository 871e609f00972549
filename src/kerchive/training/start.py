"""What a model was when a `fit` began: the script's seeds, its weights, and its count of steps.

Initial weights that a script draws anew at each start are no part of that. Keras's initializers
repeat their draw, which tells those from weights that were loaded or trained.
"""

import math
import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct

from kerchive import frameworks
from kerchive.display import printable
from kerchive.errors import KerchiveError
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.state import digests

# Where a layer's weights come from:
#   drawn    its initializer
#   trained  that draw, changed since
#   given    elsewhere, such as a file
#   unknown  it has no initializer that can tell
#   left     the phase before, unchanged since
#   changed  the phase before, changed since
Origin = Literal["drawn", "trained", "given", "unknown", "left", "changed"]
_INITIAL, _FROM_A_DRAW = ("drawn", "unknown"), ("drawn", "trained")
_MOST_DRAWN_AGAIN = 1 << 24
_MOST_LAYERS_NAMED = 3
WEIGHTS = "the starting weights"


class LayerStart(Struct):
    """One layer's weights."""

    origin: Origin
    digest: str
    # Whether the script gives it the same weights at each start.
    repeats: bool


class Start(Struct):
    """A model as a `fit` began. Files hold these names."""

    seeds: list[int]
    steps: int
    layers: list[LayerStart]

    @property
    def is_trained(self) -> bool:
        """Whether the model has training in it that no file may hold."""
        return self.steps > 0 or any(x.origin in ("trained", "changed") for x in self.layers)

    def like_chiefs(self, chiefs: "Start") -> "Start":
        """This start, where the weights that PyTorch has copied from the chief have its origin."""
        copied = {layer.digest: layer for layer in chiefs.layers}
        layers = [copied.get(layer.digest, layer) for layer in self.layers]
        return Start(self.seeds, self.steps, layers)


def _layers_of(fw: Framework, model: Any) -> list[tuple[Any, list[Any]]]:
    """Each layer that has weights of its own, with those. Seeds and metrics are none."""
    found = []
    for layer in fw.layers.layers_under(model):
        tracked = fw.objects.tracked(layer) if fw.objects.role(layer) is Role.LAYER else {}
        own = (*tracked.get("trainable", ()), *tracked.get("non_trainable", ()))
        # A scalar is compared as a setting.
        if weights := [w for w in own if w.shape != () and not fw.variables.is_seed(w)]:
            found.append((layer, weights))
    return found


def weights_of(fw: Framework, model: Any) -> list[Any]:
    """The model's weights, without its seeds, its scalars and its metrics."""
    return [weight for _, weights in _layers_of(fw, model) for weight in weights]


def digests_of(fw: Framework, model: Any) -> list[str]:
    """A digest of each layer's weights."""
    return [_digest(fw, weights) for _, weights in _layers_of(fw, model)]


def _digest(fw: Framework, weights: list[Any]) -> str:
    return digests.hashed(" ".join(digests.of(fw, weight) for weight in weights))


def steps_of(fw: Framework, model: Any) -> int:
    """The steps of the model's optimizer. 0 too if an exception has left JAX's without a value."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    counter = None if optimizer is None else fw.optimizers.counter(optimizer)
    try:
        return 0 if counter is None else int(fw.variables.read(counter))
    except KerchiveError:
        return 0


def of_first_phase(fw: Framework, model: Any) -> Start:
    """The start of a model that has not been through a `fit` of this run."""
    layers, seeds = _layers_of(fw, model), fw.seeds.of_script()
    kernels = [_kernel_of(fw, layer, weights) for layer, weights in layers]
    # A layer may have been given a copy of another's kernel, as a teacher is given its student's.
    own = {kernel.norm: kernel for kernel in kernels if kernel.origin in _FROM_A_DRAW}
    kernels = [own.get(k.norm, k) if k.origin == "given" else k for k in kernels]
    is_seeded = bool(seeds) and all(kernel.is_seeded for kernel in own.values())
    start = Start(seeds, steps_of(fw, model), [])
    pairs = list(zip(layers, kernels, strict=True))
    # Frozen layers are pretrained ones, unless some of them are seen to be new.
    freezes_draws = any(k.origin in _FROM_A_DRAW and not x.trainable for (x, _), k in pairs)
    for (layer, weights), kernel in pairs:
        repeats = {
            "drawn": kernel.is_seeded,
            "trained": is_seeded and _is_on_cpu(fw, weights[0]),
            "given": True,
            "unknown": is_seeded or not (layer.trainable or freezes_draws),
        }
        start.layers.append(LayerStart(kernel.origin, _digest(fw, weights), repeats[kernel.origin]))
    return start


def of_later_phase(fw: Framework, model: Any, left: list[str], *, may_reload: bool) -> Start:
    """The start of a model whose last phase left weights with the digests `left`.

    `may_reload`: the `fit` writes a file of weights. A script that loads that file between its
    phases finds later weights in it after a restart.
    """
    start, unchanged = Start(fw.seeds.of_script(), steps_of(fw, model), []), set(left)
    for _, weights in _layers_of(fw, model):
        digest = _digest(fw, weights)
        if digest in unchanged or may_reload:
            start.layers.append(LayerStart("left", digest, repeats=False))
        else:
            start.layers.append(LayerStart("changed", digest, _is_on_cpu(fw, weights[0])))
    return start


def _is_on_cpu(fw: Framework, weight: Any) -> bool:
    """Whether training repeats bit for bit where a weight lies. On an accelerator it may not."""
    return "cpu" in str(getattr(fw.variables.native(weight), "device", "")).lower()


class _Kernel(NamedTuple):
    """What drawing a layer's kernel again has shown."""

    origin: Origin
    # Whether the script decides the seed of that draw.
    is_seeded: bool = False
    # The same for a copy, also a transposed one.
    norm: str = ""


def _kernel_of(fw: Framework, layer: Any, weights: list[Any]) -> _Kernel:
    for name, initializer in vars(layer).items():
        seed = fw.seeds.of_initializer(initializer) if name.endswith("_initializer") else None
        if seed is None or not fw.objects.is_keras(type(initializer)):
            continue
        for weight in weights:
            own_name = weight.name.rpartition("/")[2].partition(":")[0].removesuffix("_kernel")
            is_its_own = own_name == name.removesuffix("_initializer")
            if not is_its_own or (drawn := _drawn_again(fw, initializer, weight)) is None:
                continue
            now = np.asarray(fw.variables.read(weight), np.float64).ravel()
            has_own_seed = initializer.get_config().get("seed") is not None
            is_seeded = has_own_seed or fw.seeds.follows_from_script(seed)
            return _Kernel(_origin_of(now, drawn), is_seeded, f"{np.linalg.norm(now):.9g}")
    is_constant = type(getattr(layer, "embeddings_initializer", None)).__name__ == "Constant"
    return _Kernel("given" if is_constant else "unknown")


def _drawn_again(fw: Framework, initializer: Any, weight: Any) -> Any:
    """The numbers that an initializer gave a weight. None if that cannot be repeated cheaply."""
    shape, dtype = fw.variables.spec(weight).shape, fw.variables.spec(weight).dtype
    is_plain = dtype.startswith(("float", "bfloat")) and not fw.variables.is_sharded(weight)
    if (
        not is_plain
        or not shape
        or None in shape
        or math.prod(filter(None, shape)) > _MOST_DRAWN_AGAIN
    ):
        return None
    with warnings.catch_warnings():
        # tf_keras warns that a second call gives the same numbers.
        warnings.simplefilter("ignore")
        try:
            drawn = initializer(shape, dtype=dtype)
        except ValueError:
            return None  # The layer has not used it for this weight.
    return np.asarray(frameworks.as_numpy(drawn), np.float64).ravel()


def _origin_of(now: Any, drawn: Any) -> Origin:
    """Whether weights are a draw, or much closer to it than those of any other draw would be."""
    size, own_size = np.linalg.norm(drawn), np.linalg.norm(now)
    # Some layers and scripts scale the draw.
    scale = own_size / size if own_size and size and now.size > 1 else 1.0
    if np.linalg.norm(now - scale * drawn) <= 1e-5 * own_size:
        return "drawn"
    is_near = np.linalg.norm(now - drawn) < size / 2
    # Independent weights have a cosine of about 1 / sqrt(n).
    is_aligned = float(now @ drawn) * math.sqrt(now.size) > 5 * size * own_size
    return "trained" if is_near or is_aligned else "given"


def changes(fw: Framework, model: Any, old: Start, new: Start) -> list[str]:
    """How the start of this `fit` differs from that of a checkpoint's, as "name: old -> new"."""
    if old.seeds != new.seeds:
        sides = (", ".join(map(str, start.seeds)) or "none" for start in (old, new))
        return [f"the random seed: {' -> '.join(sides)}"]
    if old.steps != new.steps:
        return [f"the optimizer's steps before this fit: {old.steps} -> {new.steps}"]
    if len(old.layers) == len(new.layers):
        differs = [_differs(*pair) for pair in zip(old.layers, new.layers, strict=True)]
    else:
        # One of the two was not built yet, or they have other layers.
        known = {layer.digest for layer in old.layers}
        differs = [x.origin not in _INITIAL and x.digest not in known for x in new.layers]
    layers = _layers_of(fw, model)
    names = [layer.name for (layer, _), is_other in zip(layers, differs, strict=True) if is_other]
    if not names:
        return []
    listed, more = ", ".join(names[:_MOST_LAYERS_NAMED]), len(names) - _MOST_LAYERS_NAMED
    listed += f" and {more} more" if more > 0 else ""
    return [f"{WEIGHTS} of {printable(listed)}: as in the run -> other weights"]


def _differs(old: LayerStart, new: LayerStart) -> bool:
    is_comparable = old.origin != new.origin or (old.repeats and new.repeats)
    return is_comparable and old.digest != new.digest
