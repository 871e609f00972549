"""What differs on a GPU. These run with KERCHIVE_GPU=1, under which all other tests use it too."""

import large
import numpy as np
import pytest

import flavours
import kerchive
from kerchive import frameworks
from kerchive.snapshot import dtypes
from zoo.base import FLAVOUR, X, Y, assert_same, compiled, functional, keras, layers, mlp, values
from zoo.native import Native

pytestmark = pytest.mark.skipif(not flavours.HAS_GPU, reason="KERCHIVE_GPU is not set")

PREDICT = """
    import sys
    import numpy as np
    import kerchive
    from zoo.base import X, Y
    model = kerchive.load(sys.argv[1], trusted=["zoo"])
    np.save(sys.argv[2], model.predict_on_batch(X))
    model.train_on_batch(X, Y)
    kerchive.save(model, sys.argv[1])
"""


def predicted_elsewhere(path, variables):
    script = flavours.script(path.with_name("predict.py"), PREDICT)
    flavours.run(script, path, path.with_suffix(".npy"), variables=variables)
    return np.load(path.with_suffix(".npy"))


def is_on_gpu(variable):
    return any(word in str(variable.value.device).lower() for word in ("cuda", "gpu"))


@pytest.mark.only(*flavours.KERAS3)
def test_a_model_goes_to_a_cpu_and_comes_back(path):
    model = compiled(mlp())
    model.train_on_batch(X, Y)
    kerchive.save(model, path)
    found = predicted_elsewhere(path, flavours.ON_CPU)
    np.testing.assert_allclose(found, model.predict_on_batch(X), atol=1e-5)
    model.train_on_batch(X, Y)
    returned = kerchive.load(path)
    assert all(map(is_on_gpu, [*returned.weights, *returned.optimizer.variables]))
    np.testing.assert_allclose(returned.predict_on_batch(X), model.predict_on_batch(X), atol=1e-5)


@pytest.mark.only("jax")
def test_jax_needs_no_cpu_platform(path):
    kerchive.save(model := compiled(mlp()), path)
    found = predicted_elsewhere(path, {"JAX_PLATFORMS": "cuda"})
    np.testing.assert_array_equal(found, model.predict_on_batch(X))


@pytest.mark.only("torch")
@pytest.mark.parametrize("variables", [{}, flavours.ON_CPU], ids=["gpu", "cpu"])
def test_pytorchs_own_objects_come_back_where_they_work(path, variables):
    kerchive.save(model := compiled(functional(Native("cuda"), layers.Dense(2))), path)
    found = predicted_elsewhere(path, variables)
    np.testing.assert_allclose(found, model.predict_on_batch(X), atol=1e-5)


@pytest.mark.only("torch")
def test_a_generator_of_a_gpu_is_refused_where_there_is_none(path):
    kerchive.save(compiled(functional(Native("cuda", draws=True), layers.Dense(2))), path)
    predicted_elsewhere(path, {})
    with pytest.raises(AssertionError, match=r"RebuildError: .*Generator of a GPU"):
        predicted_elsewhere(path, flavours.ON_CPU)


@pytest.mark.only("torch")
def test_other_state_keeps_its_devices(path):
    import torch

    state = {"random": torch.get_rng_state(), "mean": torch.ones(2, device="cuda")}
    kerchive.save(model := mlp(), path, state=state)
    returned = dict.fromkeys(state)
    kerchive.restore(model, path, state=returned)
    assert (returned["random"].device.type, returned["mean"].device.type) == ("cpu", "cuda")


def test_a_background_save_holds_the_step_at_which_it_began(path):
    model = compiled(functional(layers.Dense(4096), layers.Dense(4096), layers.Dense(2)))
    model.train_on_batch(X, Y)
    before = values([*model.weights, *model.optimizer.variables])
    saving = kerchive.save_async(model, path)
    for _ in range(3):
        model.train_on_batch(X, Y)
    saving.result()
    kerchive.restore(model, path)
    assert_same(values([*model.weights, *model.optimizer.variables]), before)


def wide():
    """Tensors of 64 MB, whose copies take long enough to be overtaken."""
    return functional(*(layers.Dense(4096) for _ in range(8)), shape=(4096,))


def stored_extremes(path):
    with kerchive.open(path) as archive:
        kernels = (archive.tensors[name] for name in archive.tensors if name.endswith("kernel"))
        return {float(extreme) for kernel in kernels for extreme in (kernel.min(), kernel.max())}


@pytest.mark.only("torch")
@pytest.mark.parametrize("in_background", [True, False])
def test_a_save_waits_for_its_stream_and_no_other_overtakes_it(path, in_background):
    import torch

    model, own, other = wide(), torch.cuda.Stream(), torch.cuda.Stream()
    kernels = [layer.kernel.value.detach() for layer in model.layers[1:]]
    torch.cuda.synchronize()
    # More than once, as a later save finds the pinned memory that an earlier one has filled.
    for step in 1, 2, 3:
        with torch.cuda.stream(own):
            torch.cuda._sleep(10**9)
            for kernel in kernels:
                kernel.fill_(step)
            saving = (kerchive.save_async if in_background else kerchive.save)(model, path)
        with torch.cuda.stream(other):
            for kernel in reversed(kernels):
                kernel.fill_(-1)
        if in_background:
            saving.result()
        torch.cuda.synchronize()
        assert stored_extremes(path) == {step}


@pytest.mark.only("jax")
def test_a_background_save_is_not_reached_by_steps_that_donate_its_arrays(path):
    import jax

    model = wide()
    variables = [layer.kernel for layer in model.layers[1:]]
    fill = jax.jit(lambda arrays, value: [0 * a + value for a in arrays], donate_argnums=0)

    def take_step(value):
        old = [variable.value for variable in variables]
        for variable, array in zip(variables, fill(old, value), strict=True):
            variable.assign(array)
        assert all(array.is_deleted() for array in old)

    for step in 1.0, 2.0, 3.0:
        take_step(step)
        saving = kerchive.save_async(model, path)
        take_step(-1.0)
        saving.result()
        assert stored_extremes(path) == {step}


@pytest.mark.only("jax", "torch")
def test_a_load_and_other_saves_leave_a_background_save_its_memory(tmp_path):
    first, second = wide(), wide()
    kerchive.save(second, tmp_path / "second.h5")
    savings = [kerchive.save_async(first, tmp_path / "first.h5")]
    savings.append(kerchive.Run(tmp_path / "run").save(1, second, background=True))
    loaded = kerchive.load(tmp_path / "second.h5")
    for saving in savings:
        saving.result()
    assert_same(values(kerchive.load(tmp_path / "first.h5").weights), values(first.weights))
    for copy in loaded, kerchive.load(tmp_path / "run"):
        assert_same(values(copy.weights), values(second.weights))


@pytest.mark.only("jax", "torch")
@pytest.mark.parametrize("in_background", [True, False])
def test_every_type_and_shape_keeps_its_bits(path, in_background):
    names = ["bool", "int8", "uint8", "int32", "float16", "bfloat16", "float32", "complex64"]
    names += ["float8_e4m3fn", "uint32" if FLAVOUR == "jax" else "float64"]
    generator, arrays = np.random.default_rng(0), {}
    for name in names:
        for shape in (), (0, 3), (3, 5, 7), (1031, 1033):
            drawn = generator.integers(0, 2 if name == "bool" else 7, shape)
            arrays[f"{name}_{len(arrays)}"] = np.asarray(drawn).astype(dtypes.NUMERIC[name])
    model, fw = mlp(), frameworks.named("keras3")

    def variable_of(array):
        if FLAVOUR == "jax":
            return keras.Variable(array, dtype=array.dtype.name, trainable=False)
        import torch

        tensor = fw.variables.on_device(fw.objects.backend.to_tensor(array))
        by_columns = tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor
        return torch.nn.Parameter(by_columns, requires_grad=False)

    source = {key: variable_of(array) for key, array in arrays.items()}
    target = {key: variable_of(np.zeros_like(array)) for key, array in arrays.items()}
    if in_background:
        kerchive.save_async(model, path, state=source).result()
    else:
        kerchive.save(model, path, state=source)
    kerchive.restore(model, path, state=target)
    for key, variable in target.items():
        np.testing.assert_array_equal(fw.variables.read(variable), arrays[key], strict=True)


@pytest.mark.only("torch")
def test_memory_that_cannot_be_pinned_still_serves(path, monkeypatch):
    import torch

    from kerchive.frameworks.backends import torch_backend, torch_cuda

    monkeypatch.setattr(torch_cuda, "_PORTABLE", 1 << 30)
    monkeypatch.setattr(torch_cuda, "POOL", pool := torch_cuda.Pool(torch_cuda._pinned))
    monkeypatch.setattr(torch_backend.BACKEND, "pool", pool)
    kerchive.save_async(model := compiled(mlp()), path).result()
    assert not torch.from_numpy(pool.take(64)).is_pinned()
    assert_same(values(kerchive.load(path).weights), values(model.weights))
    model.train_on_batch(X, Y)


SAVE_IN_BACKGROUND = """
    import sys
    import kerchive
    from zoo.base import assert_same, functional, layers, values
    model = functional(*(layers.Dense(4096) for _ in range(20)), shape=(4096,))
    kerchive.save_async(model, sys.argv[1]).result()
    assert_same(values(kerchive.load(sys.argv[1]).weights), values(model.weights))
"""


@pytest.mark.only("jax")
def test_a_state_may_be_larger_than_what_jax_will_pin(path):
    script = flavours.script(path.with_name("save.py"), SAVE_IN_BACKGROUND)
    flavours.run(script, path, variables={"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": "1"})


@pytest.mark.only("torch")
def test_a_load_sends_each_tensor_to_the_device_once(path):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        sent = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if "copy" in function.__name__ and result.is_cuda:
                self.sent += sum(a.nbytes for a in args if getattr(a, "is_cpu", False))
            return result

    kerchive.save(functional(layers.Dense(1024), shape=(1024,)), path)
    with Counting() as counting:
        kerchive.load(path)
    assert counting.sent // 2**20 == 4


MEASURE_SAVE = """
    import sys
    import large, usage
    import kerchive
    model = large.network(1)
    assert large.holds(model, 1)
    with usage.measured() as used:
        kerchive.save(model, sys.argv[1])
    print(used.peak / usage.MB)
"""


@pytest.mark.only("jax", "torch")
def test_a_save_adds_at_most_a_tensor_and_128_mb_on_the_host(path):
    script = flavours.script(path.with_name("save.py"), MEASURE_SAVE)
    assert float(flavours.run(script, path).splitlines()[-1]) < large.TENSOR_MB + 122


CHECK_UNDER_TF32 = """
    import os
    # The other tests run without TF32.
    del os.environ["NVIDIA_TF32_OVERRIDE"], os.environ["JAX_DEFAULT_MATMUL_PRECISION"]
    import keras, numpy as np
    from kerchive.frameworks import named, sample_run
    from kerchive.saving.export import comparison, runtimes

    fw = named("keras3")
    if fw.backend == "torch":
        import torch
        torch.set_float32_matmul_precision("high")
    # A small difference of large numbers, which the ten bits of TF32 lose.
    x = keras.Input((64, 256))
    dense = keras.layers.Dense(256, use_bias=False, kernel_initializer="identity")
    conv = keras.layers.Conv1D(256, 1, use_bias=False)
    model = keras.Model(x, conv(dense(x)) - 0.99 * x)
    conv.kernel.assign(np.eye(256)[None])
    runtimes.RUNNERS["onnx"] = lambda path, inputs: [0.01 * next(iter(inputs.values()))]
    print(comparison.compare_served(model, "model.onnx"))
    inputs, (coarse,) = sample_run.first_run(fw, model)
    assert np.abs(coarse - 0.01 * inputs).max() > 1e-4
    if fw.backend == "torch":
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32
"""


@pytest.mark.only("jax", "torch")
def test_a_right_export_passes_its_check_under_tf32(tmp_path):
    script = flavours.script(tmp_path / "check.py", CHECK_UNDER_TF32)
    assert "Its outputs differ by at most" in flavours.run(script)
