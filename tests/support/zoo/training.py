"""Precision, quantisation, optimizers, schedules, losses and metrics."""

import contextlib

from flavours import KERAS3
from zoo.base import (
    IS_KERAS3,
    RELEASE,
    TOKENS,
    X,
    case,
    compiled,
    data,
    functional,
    keras,
    layers,
    mlp,
    ops,
)
from zoo.subclassed import Configured, Gate

KERAS2 = ("tf_keras",)
optimizers = keras.optimizers


@contextlib.contextmanager
def policy(name):
    keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


@case(portable=False, stock=None)
def mixed_precision():
    with policy("mixed_float16"):
        model = functional(Configured(3, Gate(4)), layers.Dense(2, dtype="float32"))
        # A scale that starts too high and grows fast, so that it is in motion when saved.
        options = {"initial_scale": 2.0**17, "dynamic_growth_steps": 2}
        return compiled(
            model, keras.mixed_precision.LossScaleOptimizer(optimizers.Adam(), **options)
        )


@case(portable=False)
def loss_scale_added_by_compile():
    with policy("mixed_float16"):
        return compiled(mlp())


@case(portable=False)
def bfloat16():
    with policy("bfloat16"):
        return compiled(functional(layers.Dense(300), layers.Dense(300), layers.Dense(2)), "sgd")


def quantised(mode):
    model = mlp()
    model.quantize(mode)
    return compiled(model)


@case(on=KERAS3)
def int8():
    return quantised("int8")


@case(on=KERAS3)
def int4():
    return quantised("int4")


def float8_weights(model):
    """Keras 3.12 lists them in another order if a layer was quantised before it was built."""
    is_old = RELEASE <= (3, 12)
    return [w for x in model.layers for w in sorted(x.weights, key=lambda w: is_old and w.name)]


@case(on=KERAS3, portable=False, weights=float8_weights)
def float8():
    return quantised("float8")


@case(x=TOKENS, on=KERAS3)
def lora():
    stack = (layers.Embedding(10, 4), layers.Conv1D(3, 2), layers.Flatten(), layers.Dense(2))
    model = functional(*stack, shape=(5,), dtype="int32")
    for layer in (stack[0], stack[1], stack[3]):
        layer.enable_lora(2, lora_alpha=4)
    return compiled(model, optimizers.Adam(0.05))


@case(on=KERAS3)
def lora_on_int8():
    model = mlp()
    model.quantize("int8")
    model.layers[0].enable_lora(2)
    return compiled(model, optimizers.Adam(0.05))


@case()
def moving_average():
    options = {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 4}
    return compiled(mlp(), optimizers.Adam(0.05, amsgrad=True, **options))


@case(on=KERAS3)
def accumulation_in_the_optimizer():
    return compiled(mlp(), optimizers.Adam(0.05, gradient_accumulation_steps=4))


@case()
def exemptions_from_weight_decay():
    model, optimizer = mlp(), optimizers.AdamW(0.05, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_list=[model.layers[1].kernel], var_names=["bias"])
    return compiled(model, optimizer)


@case()
def adafactor():
    return compiled(mlp(), optimizers.Adafactor(0.05))


@case()
def schedule():
    # Keras 2's Nadam counts how often it was traced, so its early steps vary with no save at all.
    kind = optimizers.Nadam if IS_KERAS3 else optimizers.Adamax
    return compiled(mlp(), kind(optimizers.schedules.CosineDecay(0.1, 6)))


@case(on=KERAS3 if hasattr(optimizers, "OptimizerMap") else ())
def optimizer_of_optimizers():
    model = functional(layers.Dense(3, name="body"), layers.Dense(2, name="head"))
    mapping = optimizers.OptimizerMap(optimizers.Muon(0.05), {".*head.*": optimizers.Lion(0.01)})
    return compiled(model, optimizers.MultiOptimizer(mapping))


@case(on=KERAS2)
def legacy_optimizer():
    return compiled(mlp(), optimizers.legacy.Nadam(0.05, clipnorm=0.5))


@case(on=KERAS2)
def legacy_optimizer_with_loss_scale():
    inner = optimizers.legacy.Adam(0.05, decay=0.1)
    return compiled(mlp(), keras.mixed_precision.LossScaleOptimizer(inner, dynamic_growth_steps=2))


class Warmup(optimizers.schedules.LearningRateSchedule):
    def __init__(self, peak, steps=100):
        self.slope = peak / steps

    def __call__(self, step):
        return self.slope * ops.cast(step + 1, "float32")


class Tilted(keras.losses.Loss):
    def __init__(self, power):
        super().__init__(name="tilted")
        self.weight = power / 2

    def call(self, y_true, y_pred):
        return ops.mean(ops.square(y_true - self.weight * y_pred), axis=-1)


class Largest(keras.metrics.Metric):
    def __init__(self, factor):
        super().__init__(name="largest")
        self.factor = factor
        self.total = self.add_weight(name="total", shape=(), initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign_add(ops.sum(y_pred) * self.factor)

    def result(self):
        return self.total * 1


class Shrink(keras.regularizers.Regularizer):
    def __init__(self, strength):
        self.strength = strength * 2

    def __call__(self, weights):
        return self.strength * ops.sum(ops.square(weights))


def gap(y_true, y_pred):
    # Keras 3.15.1 on PyTorch passes the labels as NumPy arrays.
    return ops.mean(ops.convert_to_tensor(y_true) - y_pred)


@case(stock="weights")
def custom_schedule_loss_and_metrics():
    model = functional(layers.Dense(2, kernel_regularizer=Shrink(0.1)))
    return compiled(model, optimizers.SGD(Warmup(1.0, 20)), Tilted(3), metrics=[Largest(2.0), gap])


def weighted(weights):
    def loss(y_true, y_pred):
        return ops.mean(ops.square(y_true - y_pred) * ops.convert_to_tensor(weights))

    return loss


@case(run_code=True)
def loss_that_is_a_closure():
    return compiled(mlp(), loss=weighted(data(2) ** 2))


class HeavyBall(optimizers.Optimizer):
    def __init__(self, rate, friction):
        if IS_KERAS3:
            super().__init__(learning_rate=rate, name="heavy_ball")
        else:
            super().__init__(name="heavy_ball")
            self._learning_rate = self._build_learning_rate(rate)
        self.keep = 1 - friction
        self.speeds = []

    def build(self, variables):
        if self.speeds:
            return
        super().build(variables)
        for reference in variables:
            self.speeds.append(self.add_variable_from_reference(reference, "speed"))

    def update_step(self, gradient, variable, learning_rate=None):
        if IS_KERAS3:
            speed = self.speeds[self._get_variable_index(variable)]
        else:
            speed = self.speeds[self._index_dict[self._var_key(variable)]]
        speed.assign(speed * self.keep + gradient)
        variable.assign(variable - self.learning_rate * speed)


@case()
def custom_optimizer():
    return compiled(mlp(), HeavyBall(0.05, friction=0.2))


def accumulator():
    import gradient_accumulator

    return gradient_accumulator


# `weights` also lists the buffers that it dropped when training started.
@case(on=KERAS2, stock=None, weights=lambda m: [*m.trainable_weights, *m.gradient_accumulation])
def gradient_accumulator_model():
    inner = functional(layers.Dense(6, "tanh"), layers.Dense(2))
    wrapper = accumulator().GradientAccumulateModel
    return compiled(wrapper(accum_steps=4, inputs=inner.input, outputs=inner.output))


@case(on=KERAS2)
def gradient_accumulator_optimizer():
    inner = optimizers.legacy.Adam(0.05)
    return compiled(mlp(), accumulator().GradientAccumulateOptimizer(inner, accum_steps=4))


@case(x=3 * X + 1, on=KERAS2)
def gradient_accumulator_batch_normalization():
    normalisation = accumulator().AccumBatchNormalization(accum_steps=4, momentum=0.5)
    return compiled(functional(layers.Dense(3), normalisation, layers.Dense(2)))
