"""One of two workers that make stock Keras's calls under `patch_keras`."""

import json
import os
import sys
from pathlib import Path

import kerchive
from cluster.joining import join


def main(layout, folder, rank, *ports):
    os.chdir(Path(folder, rank))
    kerchive.patch_keras(timeout=120)
    scope = join(int(rank), ports, layout)
    from cluster.jobs import X, Y, local, network
    from zoo.base import FLAVOUR, keras

    def weights(model):
        return [local(variable) for variable in model.trainable_weights]

    with scope():
        model, other = network(is_plain=True), network(is_plain=True)
    # Each has its own working folder, so that only the chief sees these files.
    calls = [
        keras.callbacks.ModelCheckpoint("{epoch}-{loss}.h5", "loss", save_best_only=True),
        kerchive.Checkpoint("run", best="best.h5", monitor="loss"),
    ]
    model.fit(X, Y, batch_size=8, epochs=2, verbose=0, callbacks=calls, shuffle=False)
    model.save("m.h5")
    model.save("../m.keras")
    with scope():
        other.load_weights("best.h5")
        copies = [other, *map(keras.models.load_model, ("m.h5", "../m.keras"))]
    seen = {"are_same": [weights(copy) == weights(model) for copy in copies]}
    if FLAVOUR != "tf_keras" and layout == "data":
        if rank == "0":
            model.save("alone.h5")
        model.save("after.h5")
    Path(f"../seen-{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
