"""What Keras 3 no longer has, on any back end. Files know these as `kerchive.stand_ins.<name>`."""

from typing import Any

import keras

from kerchive.legacy.stand_ins import (
    convolutions,
    cropping,
    dense,
    expressions,
    layers,
    locally_connected,
    masks,
    normalizations,
    optimizers,
    resizing,
    scoring,
    training,
)

BY_NAME: dict[str, Any] = {
    found.__name__: keras.saving.register_keras_serializable("kerchive")(found)
    for found in (
        *(layers.hard_sigmoid, layers.TimeMajor, layers.WithLosses),
        *(layers.RandomHeight, layers.RandomWidth, dense.Highway, dense.MaxoutDense),
        *(locally_connected.LocallyConnected1D, locally_connected.LocallyConnected2D),
        *(expressions.TensorOperation, layers.Keras1BatchNormalization, *masks.LAYERS),
        *(scoring.crossentropy, scoring.MissingLoss, scoring.MeanOverAllSteps),
        *(scoring.MaskedMetric, cropping.Keras2RandomCrop),
        *(resizing.Keras2Resizing, resizing.Keras2UpSampling2D, convolutions.Keras2SeparableConv1D),
        normalizations.ContribInstanceNormalization,
        normalizations.ContribGroupNormalization,
        optimizers.MissingOptimizer,
    )
}
# These are not registered, so that Keras writes the names of their originals.
BY_NAME |= {
    cls.__qualname__: cls
    for module in (convolutions, optimizers, training)
    for cls in module.LOOKALIKES
}
