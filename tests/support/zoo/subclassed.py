"""Wrappers and subclasses."""

import collections
import dataclasses
import enum
import functools

import numpy as np

from flavours import KERAS3
from zoo.base import (
    FLAVOUR,
    IS_KERAS3,
    TOKENS,
    OwnStep,
    X,
    case,
    compiled,
    data,
    functional,
    gradients,
    keras,
    layers,
    mlp,
    ops,
    variable,
)


class Accumulating(OwnStep, keras.Model):
    def __init__(self, inner, steps):
        super().__init__(inputs=inner.inputs[0], outputs=inner.outputs[0])
        self.steps = steps
        self.seen = variable(0)
        self.sums = [variable(np.zeros(v.shape, "float32")) for v in self.trainable_variables]

    def step(self, x, y):
        loss, grads = gradients(lambda: ops.mean(ops.square(self(x) - y)), self.trainable_variables)
        self.seen.assign(self.seen + 1)
        is_due = ops.cast(self.seen % self.steps == 0, "float32")
        totals = [total + grad for total, grad in zip(self.sums, grads, strict=True)]
        due = [total * is_due for total in totals]
        self.optimizer.apply_gradients(zip(due, self.trainable_variables, strict=True))
        for held, total in zip(self.sums, totals, strict=True):
            held.assign(total * (1 - is_due))
        return {"loss": loss}


@case(stock=None if IS_KERAS3 else "weights")
def accumulating_wrapper():
    return compiled(Accumulating(functional(layers.Dense(6, "tanh"), layers.Dense(2)), steps=4))


class AccumulatingInGrad(keras.Model):
    """The way that PyTorch users do it: in `.grad`, with a counter in Python."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.seen = inner, 0

    def call(self, x):
        return self.inner(x)

    def train_step(self, batch):
        loss = ops.mean(ops.square(self(batch[0]) - ops.convert_to_tensor(batch[1])))
        loss.backward()
        self.seen += 1
        if self.seen % 4 == 0:
            self.optimizer.apply(
                [v.value.grad for v in self.trainable_variables], self.trainable_variables
            )
            self.zero_grad()
        return {"loss": loss}


@case(on=("torch",), portable=False, stock="weights")
def accumulating_in_pytorchs_gradients():
    return compiled(AccumulatingInGrad(mlp()))


class Pair(keras.Model):
    def __init__(self, encoder, decoder, scale=1.0):
        super().__init__()
        self.encoder, self.decoder, self.scale = encoder, decoder, scale

    def call(self, x):
        return self.decoder(self.encoder(x)) * self.scale

    def compute_output_shape(self, shape):
        return self.decoder.compute_output_shape(self.encoder.compute_output_shape(shape))


@case(stock="weights")
def sub_models_as_arguments():
    return compiled(Pair(mlp(3), mlp(2, inputs=3), scale=0.5))


class Defaulted(keras.Model):
    def __init__(self, width=4, gain=1.0):
        super().__init__()
        self.gain = gain
        self.hidden, self.out = layers.Dense(width, "tanh"), layers.Dense(2)

    def call(self, x):
        return self.out(self.hidden(x)) * self.gain


@case(stock="weights")
def argument_with_a_default():
    return compiled(Defaulted(width=7, gain=3.0))


class Mode(enum.Enum):
    ADD = "add"
    MULTIPLY = "multiply"


@dataclasses.dataclass(frozen=True)
class Options:
    depth: int
    mode: Mode


Sizes = collections.namedtuple("Sizes", "inner outer")


def shifted(x, by):
    return x + by


class Derived(keras.Model):
    def __init__(self, options, sizes):
        super().__init__()
        self.options, self.sizes = options, sizes
        self.factor = 1 / np.sqrt(sizes.inner)
        self.blocks = [
            {"dense": layers.Dense(sizes.inner), "norm": layers.LayerNormalization()}
            for _ in range(options.depth)
        ]
        self.projection = np.random.default_rng().normal(size=(4, sizes.inner)).astype("float32")
        self.offset = ops.convert_to_tensor(np.random.default_rng().random(sizes.inner, "float32"))
        self.shift = functools.partial(shifted, by=0.25)
        self.activation = keras.activations.get("tanh")
        self.finish = self.through_head
        self.head = layers.Dense(sizes.outer)
        self.never_called = layers.Dense(3)

    def through_head(self, x):
        return self.head(x)

    def call(self, x):
        x = ops.matmul(x, self.projection) * float(self.factor) + self.offset
        for block in self.blocks:
            change = self.activation(block["norm"](block["dense"](x)))
            x = x + change if self.options.mode is Mode.ADD else x * change
        return self.finish(self.shift(x))


@case(stock=None)
def derived_attributes():
    return compiled(Derived(Options(2, Mode.MULTIPLY), Sizes(5, 2)))


class Gan(keras.Model):
    def __init__(self, generator, critic):
        super().__init__()
        self.generator, self.critic = generator, critic
        self.generator_loss = keras.metrics.Mean(name="generator_loss")

    def compile(self, generator_optimizer, critic_optimizer, loss_fn):
        super().compile()
        self.generator_optimizer, self.critic_optimizer = generator_optimizer, critic_optimizer
        self.loss_fn = loss_fn

    def call(self, x):
        return self.critic(self.generator(x))

    def train_step(self, batch):
        noise, real = batch[:2]
        ones = np.ones((8, 1), "float32")

        def critic_loss():
            return self.loss_fn(ones, self.critic(real)) + self.loss_fn(0 * ones, self(noise))

        for optimizer, part, loss_of in (
            (self.critic_optimizer, self.critic, critic_loss),
            (self.generator_optimizer, self.generator, lambda: self.loss_fn(ones, self(noise))),
        ):
            loss, grads = gradients(loss_of, part.trainable_variables)
            optimizer.apply_gradients(zip(grads, part.trainable_variables, strict=True))
        self.generator_loss.update_state(loss)
        return {"generator_loss": self.generator_loss.result()}


def gan_step(model, x, y):
    # JAX's own loop carries the state of one optimizer only.
    model.train_step((x, y)) if FLAVOUR == "jax" else model.train_on_batch(x, y)


@case(step=gan_step, stock="weights")
def gan():
    model = Gan(mlp(2), mlp(1, inputs=2))
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), keras.optimizers.RMSprop(0.02, momentum=0.5), loss)
    model(X)
    return model


class Vae(keras.Model):
    def __init__(self, latent):
        super().__init__()
        self.mean, self.log_variance = layers.Dense(latent), layers.Dense(latent)
        self.decoder = mlp(2, inputs=latent)
        self.divergence = keras.metrics.Mean(name="divergence")
        if IS_KERAS3:
            self.generator = keras.random.SeedGenerator()
        else:
            import tensorflow as tf

            self.generator = tf.random.Generator.from_non_deterministic_state()

    def noise(self, shape):
        if IS_KERAS3:
            return keras.random.normal(shape, seed=self.generator)
        return self.generator.normal(shape)

    def call(self, x, training=False):
        mean, log_variance = self.mean(x), self.log_variance(x)
        divergence = ops.mean(ops.square(mean) + ops.exp(log_variance) - log_variance)
        self.add_loss(divergence)
        if training:
            self.divergence.update_state(divergence) if FLAVOUR != "jax" else None
            mean = mean + ops.exp(log_variance / 2) * self.noise(ops.shape(mean))
        return self.decoder(mean)


@case(trains_alike=False, stock="weights" if IS_KERAS3 else None)
def vae():
    return compiled(Vae(3))


class GlobalNoise(layers.Layer):
    def call(self, x, training=False):
        return x + keras.random.normal(ops.shape(x)) if training else x

    def compute_output_shape(self, shape):
        return shape


@case(on=("tensorflow", "torch"), portable=False)
def layer_that_uses_the_global_seed():
    return compiled(functional(GlobalNoise(), layers.Dense(2)))


class Gate(layers.Layer):
    """Makes its weights in `build`, with a regulariser, a constraint and a dropped handle."""

    def __init__(self, units, **options):
        super().__init__(**options)
        self.units = units
        self.supports_masking = True

    def build(self, shape):
        self.kernel = self.add_weight(
            name="w",
            shape=(shape[-1], self.units),
            regularizer=keras.regularizers.L2(0.1),
            constraint=keras.constraints.MaxNorm(0.5),
        )
        self.add_weight(name="v", shape=(self.units,), initializer="random_normal")
        self.inner = layers.Dense(self.units)
        self.inner.build(shape)

    def call(self, x):
        return ops.matmul(x, self.kernel) * self.trainable_weights[1] + self.inner(x)


@case(stock="weights")
def weights_made_in_build():
    return compiled(functional(Gate(2, activity_regularizer=keras.regularizers.L1(0.01))))


# With PyTorch, Keras never zeroes the gradient of a weight whose path is taken.
@case(portable=False)
def twins_with_the_same_paths():
    twins = [functional(Gate(4, name="twin")) for _ in range(2)]
    return compiled(functional(*twins, layers.Dense(2)))


class WideDense(layers.Dense):
    def __init__(self, half):
        super().__init__(2 * half, activation="tanh", kernel_regularizer="l2")
        self.half_units = half

    def call(self, x):
        return super().call(x) * self.half_units


class ScaledDense(layers.Dense):
    def __init__(self, units, start):
        super().__init__(units, kernel_regularizer="l1")
        self.start = start

    def build(self, shape):
        super().build(shape)
        initializer = keras.initializers.Constant(self.start)
        self.gain = self.add_weight(name="gain", shape=(), initializer=initializer)

    def call(self, x):
        return super().call(x) * self.gain


class LoudDense(layers.Dense):
    def call(self, x):
        return super().call(x) * 2


@case(stock="weights")
def subclasses_of_a_built_in_layer():
    return compiled(functional(WideDense(3), LoudDense(4), ScaledDense(2, start=0.5)))


class Configured(layers.Layer):
    """Has a config of its own, parts that it makes itself, and something unrecordable."""

    def __init__(self, units, inner, activation=None, **options):
        super().__init__(**options)
        self.units, self.inner = units, inner
        self.activation = keras.activations.get(activation)
        self.first, self.second = layers.Dense(units), layers.Dense(units)
        self.rows = iter(())
        self.mixing = np.random.default_rng().random(units, "float32")

    def call(self, x):
        x = self.activation(self.second(self.first(self.inner(x))))
        return x * ops.cast(self.mixing, x.dtype)

    def get_config(self):
        return super().get_config() | {
            "units": self.units,
            "inner": keras.saving.serialize_keras_object(self.inner),
            "activation": keras.activations.serialize(self.activation),
        }

    @classmethod
    def from_config(cls, config):
        return cls(inner=keras.saving.deserialize_keras_object(config.pop("inner")), **config)


@case(stock=None)
def class_with_a_config():
    shared = Gate(4)
    block = Configured(2, shared, activation="tanh")
    model = functional(shared, block)
    block.first.trainable = False
    return compiled(model)


class Forgetful(keras.Model):
    def __init__(self, units, width=3, **options):
        super().__init__(**options)
        self.units = units
        self.hidden, self.out = layers.Dense(width), layers.Dense(units)

    def call(self, x):
        return self.out(self.hidden(x))

    def get_config(self):
        return {"units": self.units}


@case(stock="weights")
def config_that_leaves_out_an_argument():
    return compiled(Forgetful(2, width=9))


class ConfiguredGan(Gan):
    def __init__(self, latent, **options):
        super().__init__(mlp(2, inputs=latent), mlp(1, inputs=2))
        self.latent = latent

    def get_config(self):
        return {"latent": self.latent}


@case(step=gan_step, stock="weights")
def gan_with_a_config():
    model = ConfiguredGan(4)
    model.compile(keras.optimizers.Adam(), keras.optimizers.SGD(0.1, 0.9), keras.losses.Huber())
    compiled(model.critic, "adagrad")
    model(X)
    return model


class TiedOutput(layers.Layer):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.embedding.embeddings))


class TiedByVariable(layers.Layer):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.table))


@case(x=TOKENS, y=data(8, 5, 10), stock="weights")
def tied_embeddings():
    embedding = layers.Embedding(10, 3)
    stack = (embedding, layers.Dense(3), TiedOutput(embedding))
    return compiled(functional(*stack, shape=(5,), dtype="int32"))


class TiedModel(keras.Model):
    def __init__(self):
        super().__init__()
        embedding = layers.Embedding(10, 3)
        embedding.build((None, 5))
        self.out = TiedByVariable(embedding.embeddings)
        self.embedding = embedding

    def call(self, tokens):
        return self.out(self.embedding(tokens))


@case(x=TOKENS, y=data(8, 5, 10), stock="weights")
def embeddings_tied_by_their_variable():
    return compiled(TiedModel())


class Cell(layers.Layer):
    def __init__(self, units, **options):
        super().__init__(**options)
        self.state_size = self.output_size = units

    def build(self, shape):
        self.kernel = self.add_weight(name="kernel", shape=(shape[-1], self.state_size))
        self.loop = self.add_weight(name="loop", shape=(self.state_size, self.state_size))

    def call(self, x, states):
        output = ops.tanh(ops.matmul(x, self.kernel) + ops.matmul(states[0], self.loop))
        return output, [output]


@case(x=data(8, 3, 4), stock="weights")
def users_layers_inside_built_in_ones():
    with keras.saving.custom_object_scope({"Cell": Cell}):
        both_ways = layers.Bidirectional(layers.RNN(Cell(3), return_sequences=True))
    return compiled(
        functional(
            layers.TimeDistributed(Pair(mlp(3), mlp(4, inputs=3))),
            both_ways,
            layers.RNN([Cell(3), Cell(2)]),
            shape=(3, 4),
        )
    )


class WithHooks(layers.Layer):
    """Keeps state where only its own saving methods reach."""

    def __init__(self, **options):
        super().__init__(**options)
        self.hidden = collections.UserDict(gain=1.0, bias=0.0)
        self.weight = self.add_weight(name="weight", shape=(), initializer="ones")

    def call(self, x):
        return x * self.weight * self.hidden["gain"] + self.hidden["bias"]

    def get_config(self):
        return super().get_config()

    def save_own_variables(self, store):
        super().save_own_variables(store)
        store["gain"] = self.hidden["gain"]

    def load_own_variables(self, store):
        self.weight.assign(store["0"])
        self.hidden["gain"] = float(store["gain"][()])

    def save_assets(self, folder):
        with open(f"{folder}/bias.txt", "w") as file:
            file.write(repr(self.hidden["bias"]))

    def load_assets(self, folder):
        with open(f"{folder}/bias.txt") as file:
            self.hidden["bias"] = float(file.read())


@case(stock=None)
def own_saving_methods():
    layer = WithHooks()
    layer.hidden.update(gain=2.5, bias=-1.0)
    return compiled(functional(layer, layers.Dense(2)))


class Stack(keras.Sequential):
    def __init__(self, width):
        super().__init__([layers.Dense(width, "tanh"), layers.Dense(2)])
        self.width = width


@case(stock="weights")
def subclass_of_sequential():
    return compiled(Stack(5))


class OddTensors(layers.Layer):
    def build(self, shape):
        self.scalar = self.add_weight(name="scalar", shape=(), initializer="ones")
        self.empty = self.add_weight(name="e", shape=(0, 3), initializer="zeros", trainable=False)
        self.flags = variable(np.array([True, False]))
        self.no_array = np.zeros((2, 0), "int16")

    def call(self, x):
        return x * self.scalar + ops.sum(self.empty) + ops.sum(ops.cast(self.flags, "float32"))


@case()
def empty_and_scalar_tensors():
    return compiled(functional(OddTensors(), layers.Dense(2)))


class RawTensorFlow(keras.Model):
    def __init__(self):
        import tensorflow as tf

        super().__init__()
        self.calls = tf.Variable(0.0, trainable=False)
        self.label = tf.Variable(["naïve", "a\0"], trainable=False)
        self.holder = tf.Module()
        self.holder.bias = tf.Variable(tf.random.normal((2,)), trainable=False)
        self.dense, self.squash, self.kind = layers.Dense(2), tf.nn.softsign, tf.float32
        self.traced = tf.function(self.combine)

    def combine(self, x):
        return self.squash(x) + self.holder.bias

    def call(self, x, training=False):
        import tensorflow as tf

        if training:
            self.calls.assign_add(1.0)
        length = tf.cast(tf.reduce_sum(tf.strings.length(self.label)), self.kind)
        return self.traced(self.dense(x)) * self.calls + length


@case(on=("tensorflow", "tf_keras"), portable=False, stock=None)
def raw_tensorflow_variables():
    return compiled(RawTensorFlow())


@case(on=("torch",), portable=False, run_code=True, stock=None)
def wrapped_torch_module():
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.BatchNorm1d(2))
    return compiled(keras.Sequential([layers.TorchModuleWrapper(module)]))


class Attention(layers.Layer):
    def __init__(self, width, **options):
        super().__init__(**options)
        self.width = width
        self.attend, self.out = layers.MultiHeadAttention(2, width), layers.Dense(2)

    def call(self, x):
        return self.out(self.attend(x, x))[:, 0]

    def get_config(self):
        return super().get_config() | {"width": self.width}


@case(x=data(8, 3, 4), stock="model")
def attention_inside_a_class_with_a_config():
    return compiled(functional(Attention(4), shape=(3, 4)))


@case(x=data(8, 3, 4), on=KERAS3, stock="weights")
def parts_changed_after_construction():
    block = Attention(4)
    model = functional(block, shape=(3, 4))
    model.quantize("int8")
    block.out.enable_lora(2)
    block.attend._query_dense.enable_lora(1)
    return compiled(model)
