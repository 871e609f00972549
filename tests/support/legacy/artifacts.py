"""Write checkpoints and SavedModels with tf_keras, each beside its results: `artifacts FOLDER`."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tf_keras.protobuf import saved_metadata_pb2

from legacy.tracked_models import MODELS, X, Y
from zoo.base import keras, layers

OPTIMIZERS = {
    "new": lambda: keras.optimizers.Adam(0.05),
    "old": lambda: keras.optimizers.legacy.RMSprop(0.05, momentum=0.5),
}


def trained(name, kind):
    model = MODELS[name]()
    model.compile(OPTIMIZERS[kind](), "mse", metrics=["mae"], run_eagerly=True)
    model.train_on_batch(X, Y)
    # As ReduceLROnPlateau does.
    model.optimizer.learning_rate = 0.02
    return model


def record(model, name):
    before = model(X).numpy()
    model.train_on_batch(X, Y)
    np.savez(f"{name}.npz", x0=X, y0=before, t0=Y, next0=model(X).numpy())


def as_before_2_5(folder):
    """Move the metadata into the graph's file, where it used to be."""
    own, graph = Path(folder, "keras_metadata.pb"), Path(folder, "saved_model.pb")
    saved = saved_model_pb2.SavedModel.FromString(graph.read_bytes())
    for node in saved_metadata_pb2.SavedMetadata.FromString(own.read_bytes()).nodes:
        metadata = json.loads(node.metadata)
        if metadata["class_name"] == "Stack":
            del metadata["config"], metadata["model_config"]["config"]
        objects = saved.meta_graphs[0].object_graph_def.nodes
        objects[node.node_id].user_object.metadata = json.dumps(metadata)
    graph.write_bytes(saved.SerializeToString())
    own.unlink()


def write_models():
    for name in MODELS:
        for kind in OPTIMIZERS:
            model, stem = trained(name, kind), f"{name}_{kind}"
            model.save_weights(f"{stem}.ckpt")
            model.save(stem, save_traces=False)
            if kind == "old":
                as_before_2_5(stem)
            if name == "plain":
                Path(f"{stem}.json").write_text(model.to_json())
                model.save(f"{stem}.h5")
            record(model, stem)


def write_other_checkpoints():
    model, other = trained("plain", "new"), trained("plain", "old")
    optimizer, model.optimizer = model.optimizer, None
    beside = tf.train.Checkpoint(
        net=model, opt=optimizer, step=tf.Variable(3), data=iter(tf.data.Dataset.range(3))
    )
    manager = tf.train.CheckpointManager(beside, "managed", max_to_keep=None)
    weights = model.get_weights()
    model.set_weights(other.get_weights())
    manager.save()
    model.set_weights(weights)
    manager.save()
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=100)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(net=model, opt=optimizer).write("sharded/ckpt", options)
    tf.train.Checkpoint(student=other, teacher=model).write("pair/ckpt")
    model.optimizer = optimizer
    record(model, "managed")


def write_state_beside_weights():
    words = np.array([["red green green"], ["blue what"]])
    Path("words.txt").write_text("blue what\nred\n")
    text, listed = layers.TextVectorization(), layers.StringLookup(vocabulary="words.txt")
    text.adapt(words[:1])
    weighted = layers.TextVectorization(output_mode="tf_idf")
    weighted.adapt(words)
    inputs = keras.Input((1,), dtype="string")
    outputs = [
        layers.Embedding(9, 2)(text(inputs)),
        listed(inputs),
        layers.Dense(2)(weighted(inputs)),
    ]
    (model := keras.Model(inputs, outputs)).save("text", save_traces=False)
    np.savez("text.npz", x0=words, **{f"y{n}": y for n, y in enumerate(model(words))})
    os.remove("words.txt")

    scaler = layers.Normalization()
    scaler.adapt(X)
    parts = [scaler, layers.SimpleRNN(2, stateful=True, unroll=True), layers.BatchNormalization()]
    model = keras.Sequential([keras.Input(X.shape[1:], len(X)), *parts])
    model(X, training=True)
    model.save("stateful")
    np.savez("stateful.npz", x0=X, y0=model(X))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    keras.utils.set_random_seed(0)
    write_models()
    write_other_checkpoints()
    write_state_beside_weights()
