"""One of two workers that make stock Keras's calls under `patch_keras`."""

import json
import os
import sys
from pathlib import Path

import kerchive
from cluster.joining import join
from kerchive.distributed import worker_group


def without_saying_who_calls(rank, scope):
    """Save alone and together, and return what this worker then gets back from each file."""
    from cluster.jobs import local, network
    from zoo.base import FLAVOUR, IS_KERAS3, keras

    def barrier():
        if FLAVOUR == "torch":
            sys.modules["torch"].distributed.barrier()
        else:
            worker_group(None, 120).exchange()

    def statistic(name):
        return local(keras.models.load_model(name).layers[0].moving_mean)[0]

    with scope():
        keras.utils.set_random_seed(0)
        spread = network()
    # On JAX it is sharded, and on TensorFlow its statistics span the workers, so all must save.
    spread.save("../spread.h5")
    barrier()
    with scope():
        twin = keras.models.load_model("../spread.h5")
        twin.load_weights("../spread.h5")
    assert list(map(local, twin.trainable_weights)) == list(map(local, spread.trainable_weights))
    if FLAVOUR == "tf_keras":
        spread.save(f"../spread-{rank}.h5")
    if IS_KERAS3:
        keras.distribution.set_distribution(None)
    model = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization()])
    found = []
    if rank == 0:
        model.save("../own.h5")
        statistic("../own.h5")
    for epoch in (1, 2):
        model.layers[0].moving_mean.assign([10.0 * epoch + rank] * 4)
        barrier()
        model.save("../own.h5")
        barrier()
        found.append(statistic("../own.h5"))
    barrier()
    if rank == 0:
        model.layers[0].moving_mean.assign([30.0] * 4)
        if FLAVOUR != "torch":
            # Only PyTorch counts its collectives. Elsewhere, the weights tell saves apart.
            model.layers[0].beta.assign([1.0] * 4)
        model.save("../own.h5")
    barrier()
    found.append(statistic("../own.h5"))
    barrier()
    return found


def main(layout, folder, rank, *ports):
    os.chdir(Path(folder, rank))
    patch = kerchive.patch_keras(cluster=True, timeout=120)
    scope = join(int(rank), ports, layout)
    from cluster.jobs import X, Y, local, network
    from zoo.base import keras

    def weights(model):
        return [local(variable) for variable in model.trainable_weights]

    with scope():
        model, other = network(is_plain=True), network(is_plain=True)
    # Each has its own working folder, so that only the chief sees these files.
    calls = [
        keras.callbacks.ModelCheckpoint("{epoch}-{loss}.h5", "loss", save_best_only=True),
        kerchive.Checkpoint("run", best="best.h5", monitor="loss"),
    ]
    model.fit(kerchive.Batches(X, Y, batch_size=8), epochs=2, verbose=0, callbacks=calls)
    model.save("m.h5")
    model.save("../m.keras")
    with scope():
        other.load_weights("best.h5")
        copies = [other, *map(keras.models.load_model, ("m.h5", "../m.keras"))]
    seen = {"are_same": [weights(copy) == weights(model) for copy in copies]}
    patch.undo()
    kerchive.patch_keras(timeout=120)
    seen["own"] = without_saying_who_calls(int(rank), scope)
    Path(f"../seen-{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
