"""Models in the style of Keras's published examples."""

import collections
import enum
import math

import numpy as np

from flavours import KERAS3
from zoo.base import (
    FLAVOUR,
    TOKENS,
    OwnStep,
    X,
    Y,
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


def descend(optimizer, loss_of, variables):
    loss, grads = gradients(loss_of, variables)
    optimizer.apply_gradients(zip(grads, variables, strict=True))
    return loss


def sinusoids(x):
    frequencies = ops.exp(ops.linspace(0.0, math.log(10.0), 2))
    return ops.concatenate([ops.sin(frequencies * x), ops.cos(frequencies * x)], axis=-1)


def denoiser():
    noisy, level = keras.Input((4,)), keras.Input((1,))
    joined = layers.Concatenate()([noisy, layers.Lambda(sinusoids, output_shape=(4,))(level)])
    return keras.Model([noisy, level], layers.Dense(4)(joined))


class Diffusion(OwnStep, keras.Model):
    def __init__(self):
        super().__init__()
        self.normalizer = layers.Normalization()
        self.network, self.average = denoiser(), denoiser()
        self.seeds = keras.random.SeedGenerator()

    def compile(self, **options):
        super().compile(**options)
        self.noise_loss = keras.metrics.Mean(name="noise_loss")

    @property
    def metrics(self):
        return [self.noise_loss]

    def call(self, x):
        return self.average([self.normalizer(x), ops.ones_like(x[:, :1])])

    def step(self, x, y):
        x = self.normalizer(x)
        noise = keras.random.normal(ops.shape(x), seed=self.seeds)
        level = keras.random.uniform((ops.shape(x)[0], 1), seed=self.seeds)

        def loss_of():
            return ops.mean(ops.square(self.network([x + level * noise, level]) - noise))

        self.noise_loss.update_state(descend(self.optimizer, loss_of, self.network.weights))
        for weight, average in zip(self.network.weights, self.average.weights, strict=True):
            average.assign(0.5 * average + 0.5 * weight)
        return {"noise_loss": self.noise_loss.result()}


@case(y=X, on=KERAS3, trains_alike=False, stock="weights")
def diffusion():
    model = Diffusion()
    model.normalizer.adapt(3 * X + 1)
    model.compile(optimizer=keras.optimizers.AdamW(0.05), loss="mae")
    model(X)
    model.optimizer.build(model.network.weights)
    return model


class Contrastive(keras.Model):
    def __init__(self, temperature, queue_size):
        super().__init__()
        self.temperature = temperature
        self.augment = keras.Sequential([layers.GaussianNoise(0.3), layers.Dropout(0.2)])
        self.encoder = mlp(3)
        self.probe = layers.Dense(2)
        self.queue = keras.Variable(keras.random.normal((queue_size, 3)), trainable=False)
        self.agreement = keras.metrics.Mean(name="agreement")

    def call(self, x, training=False):
        first, second = (self.encoder(self.augment(x, training=training)) for _ in range(2))
        similarities = ops.matmul(first, ops.transpose(self.queue)) / self.temperature
        nearest = ops.take(self.queue, ops.argmax(similarities, axis=1), axis=0)
        self.add_loss(ops.mean(ops.square(nearest - second)))
        if training:
            self.queue.assign(ops.concatenate([first[:2], self.queue[:-2]]))
        return self.probe(ops.stop_gradient(first))


@case(on=KERAS3, trains_alike=False, stock="weights")
def contrastive():
    return compiled(Contrastive(0.1, queue_size=6), metrics=[keras.metrics.MeanAbsoluteError()])


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher

    def compile(self, optimizer, metrics, student_loss, distillation_loss, alpha=0.1):
        super().compile(optimizer=optimizer, metrics=metrics)
        self.student_loss, self.distillation_loss = student_loss, distillation_loss
        self.alpha = alpha

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        soft = self.distillation_loss(self.teacher(x, training=False), y_pred)
        return self.alpha * self.student_loss(y, y_pred) + (1 - self.alpha) * soft

    def call(self, x):
        return self.student(x)


@case(stock="weights")
def distillation():
    teacher = compiled(mlp(), metrics=[keras.metrics.MeanAbsoluteError()])
    teacher.trainable = False
    model = Distiller(mlp(), teacher)
    losses = keras.losses.MeanSquaredError(), keras.losses.Huber(0.5)
    model.compile("adam", [keras.metrics.MeanAbsoluteError(name="mae")], *losses, alpha=0.3)
    return model


def sparse_product(dense):
    """A sparse matrix of the back end, and its function that multiplies it with a dense one."""
    if FLAVOUR == "torch":
        import torch

        return torch.tensor(dense).to_sparse(), torch.sparse.mm
    if FLAVOUR == "jax":
        import operator

        from jax.experimental import sparse

        return sparse.BCOO.fromdense(dense), operator.matmul
    import tensorflow as tf

    return tf.sparse.from_dense(dense), tf.sparse.sparse_dense_matmul


class GraphNetwork(keras.Model):
    def __init__(self, features, adjacency):
        super().__init__()
        self.features = ops.convert_to_tensor(features)
        self.adjacency, self.multiply = sparse_product(adjacency)
        self.messages = [layers.Dense(2, "tanh") for _ in range(2)]

    def call(self, nodes):
        states = self.features
        for message in self.messages:
            states = self.multiply(self.adjacency, message(states))
        return ops.matmul(nodes, states)


@case(portable=False, stock="weights" if FLAVOUR == "torch" else None, run_code=True)
def graph_network():
    # Unseeded, so that a restore has to set them.
    rng = np.random.default_rng()
    adjacency = rng.random((4, 4), "float32") * np.tri(4, dtype="float32")
    return compiled(GraphNetwork(rng.random((4, 3), "float32"), adjacency))


Transition = collections.namedtuple("Transition", "state reward")


class Phase(enum.Enum):
    EXPLORE = 1.0
    EXPLOIT = 0.5


class Agent(keras.Model):
    def __init__(self):
        super().__init__()
        self.online, self.target = compiled(mlp()), mlp()
        self.memory = collections.deque(maxlen=1200)
        self.rng = np.random.default_rng()
        self.phase, self.epsilon = Phase.EXPLORE, 1.0

    def call(self, x):
        return self.target(x)

    def learn(self, x, y):
        for row in self.rng.integers(len(x), size=380):
            self.memory.append(Transition(x[row] * self.phase.value, y[row] + self.epsilon))
        self.epsilon *= 0.9
        self.phase = Phase.EXPLOIT if len(self.memory) > 1000 else Phase.EXPLORE
        batch = [self.memory[n] for n in self.rng.integers(len(self.memory), size=8)]
        self.online.train_on_batch(*map(np.array, zip(*batch, strict=True)))
        self.target.set_weights(self.online.get_weights())


@case(stock="weights", step=Agent.learn)
def deep_q_learning():
    agent = Agent()
    agent(X)
    return agent


class Flow(keras.Model):
    def __init__(self, depth):
        super().__init__()
        self.masks = np.array([[0, 1, 0, 1], [1, 0, 1, 0]] * (depth // 2), "float32")
        self.couplings = [mlp(4) for _ in range(depth)]
        if FLAVOUR == "torch":
            import torch

            normal = torch.distributions.Normal(torch.zeros(4), torch.ones(4))
            self.prior, self.squash = torch.distributions.Independent(normal, 1), torch.tanh
        else:
            import tensorflow as tf

            self.prior, self.squash = tf.linalg.LinearOperatorDiag([1.0, 2.0, 1.0, 2.0]), tf.tanh

    def call(self, x):
        for mask, coupling in zip(self.masks, self.couplings, strict=True):
            mask = ops.convert_to_tensor(mask)
            x = x + (1 - mask) * self.squash(coupling(x * mask))
        energy = -self.prior.log_prob(x) if FLAVOUR == "torch" else self.prior.matvec(x) ** 2
        self.add_loss(ops.mean(energy))
        return x


@case(
    y=X,
    on=("torch", "tensorflow", "tf_keras"),
    portable=False,
    stock="weights" if FLAVOUR == "tf_keras" else None,
    run_code=True,
)
def normalising_flow():
    return compiled(Flow(2))


class Quantizer(layers.Layer):
    def __init__(self, codes, **options):
        super().__init__(**options)
        self.codebook = variable(data(codes, 3, seed=5), trainable=True)

    def call(self, x):
        distances = ops.sum(ops.square(x[:, None] - self.codebook), axis=-1)
        nearest = ops.take(self.codebook, ops.argmin(distances, axis=1), axis=0)
        self.add_loss(ops.mean(ops.square(nearest - ops.stop_gradient(x))))
        return x + ops.stop_gradient(nearest - x)


@case(y=X, on=KERAS3)
def vector_quantisation():
    return compiled(functional(layers.Dense(3), Quantizer(5), layers.Dense(4)))


def margin_loss(margin):
    def contrastive_loss(y_true, y_pred):
        return ops.mean(ops.square(margin - y_pred) * ops.convert_to_tensor(y_true))

    return contrastive_loss


@case(
    x=[X, data(8, 4, seed=3)],
    y=np.abs(Y[:, :1]),
    run_code=True,
    stock="model" if FLAVOUR == "tf_keras" else "weights",
)
def siamese():
    tower, ends = mlp(3), [keras.Input((4,)), keras.Input((4,))]
    distance = layers.Lambda(
        lambda pair: ops.sum(ops.square(pair[0] - pair[1]), axis=1, keepdims=True),
        output_shape=(1,),
    )
    outputs = layers.BatchNormalization()(distance([tower(end) for end in ends]))
    return compiled(keras.Model(ends, outputs), "rmsprop", margin_loss(1.0), metrics=["mae"])


@case(x=data(8, 3, 4))
def positions_outside_the_graph():
    """The Embedding is called on a constant, so the graph holds its random output and no layer."""
    inputs = keras.Input((3, 4))
    positions = layers.Embedding(3, 4)(ops.convert_to_tensor(np.arange(3)))
    x = inputs + (positions.detach() if FLAVOUR == "torch" else positions)
    x = layers.MultiHeadAttention(2, 2)(x, x) * 0.5
    return compiled(keras.Model(inputs, layers.Dense(2)(layers.GlobalAveragePooling1D()(x))))


class FourierFeatures(layers.Layer):
    def build(self, shape):
        self.projection = np.random.default_rng().normal(size=(shape[-1], 3)).astype("float32")

    def call(self, x):
        return ops.tanh(ops.matmul(x, ops.convert_to_tensor(self.projection)))


@case(stock=None)
def random_features():
    return compiled(functional(FourierFeatures(), layers.Dense(2)))


class SwitchBlock(layers.Layer):
    def __init__(self, experts):
        super().__init__()
        self._self_attention = layers.MultiHeadAttention(1, 2)
        self.router = layers.Dense(experts, "softmax")
        self.experts = {f"expert {n}": layers.Dense(4) for n in range(experts)}
        self.supports_masking = True

    def call(self, x):
        x = x + self._self_attention(x, x)
        gates = self.router(x)
        self.add_loss(0.1 * ops.mean(ops.square(gates)))
        return sum(gates[..., n : n + 1] * e(x) for n, e in enumerate(self.experts.values()))


@case(x=TOKENS, stock="model" if FLAVOUR == "tf_keras" else "weights")
def mixture_of_experts():
    stack = (layers.Embedding(10, 4, mask_zero=True), SwitchBlock(2))
    stack += (layers.GlobalAveragePooling1D(), layers.Dense(2))
    return compiled(functional(*stack, shape=(5,), dtype="int32"))


class Endpoint(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.loss_function = keras.losses.huber
        self.error = keras.metrics.Mean(name="error")

    def call(self, targets, predictions):
        loss = ops.mean(self.loss_function(targets, predictions))
        self.add_loss(loss)
        self.error.update_state(loss)
        return predictions


@case(x={"x": X, "targets": Y}, y=None)
def endpoint_layer():
    inputs = {"x": keras.Input((4,), name="x"), "targets": keras.Input((2,), name="targets")}
    model = keras.Model(inputs, Endpoint()(inputs["targets"], layers.Dense(2)(inputs["x"])))
    return compiled(model, loss=None)


class Recommender(keras.Model):
    def __init__(self, count, size, **options):
        super().__init__(**options)
        self.count, self.size = count, size
        penalty = keras.regularizers.l2(1e-2)
        self.users = layers.Embedding(count, size, "he_normal", penalty)
        self.items = layers.Embedding(count, size, "he_normal", penalty)

    def call(self, pairs):
        return ops.sum(self.users(pairs[:, 0]) * self.items(pairs[:, 1]), axis=1, keepdims=True)

    def get_config(self):
        return {"count": self.count, "size": self.size, "name": self.name}


@case(x=TOKENS[:, :2], y=(Y[:, :1] > 0).astype("float32"), stock="weights", trains_alike=False)
def recommender():
    metrics = [keras.metrics.AUC(from_logits=True), keras.metrics.BinaryAccuracy(threshold=0.0)]
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    return compiled(Recommender(10, 3), loss=loss, metrics=metrics)


class Mixup(layers.Layer):
    def call(self, x, training=False):
        return x * float(np.random.uniform(0.5, 1)) if training else x


@case(on=("torch",), portable=False)
def numpy_noise_in_a_layer():
    return compiled(functional(layers.Dense(2), Mixup()))


class MixtureLoss:
    def __init__(self, components):
        self.components = components
        self.__name__ = "mixture"

    def __call__(self, y_true, y_pred):
        means, scales = y_pred[:, : self.components], ops.exp(y_pred[:, self.components :])
        gaps = (ops.convert_to_tensor(y_true)[:, :1] - means) / scales
        return ops.mean(ops.square(gaps) + y_pred[:, self.components :], axis=-1)


@case()
def mixture_density():
    return compiled(mlp(4), loss=MixtureLoss(2))
