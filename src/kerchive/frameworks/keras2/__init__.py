"""What is particular to Keras 2: `tf_keras`, and the `tf.keras` of TensorFlow up to 2.15."""

from typing import Any

from kerchive.frameworks.framework import Framework
from kerchive.frameworks.keras2.configs import Keras2Configs
from kerchive.frameworks.keras2.graphs import Keras2Graphs
from kerchive.frameworks.keras2.layers import Keras2Layers
from kerchive.frameworks.keras2.objects import Keras2Objects
from kerchive.frameworks.keras2.optimizers import Keras2Optimizers
from kerchive.frameworks.keras2.seeds import Keras2Seeds
from kerchive.frameworks.keras2.stock import Keras2Stock
from kerchive.frameworks.keras2.symbols import Keras2Symbols
from kerchive.frameworks.keras2.variables import Keras2Variables


def create(keras: Any) -> Framework:
    """The adapters for an imported Keras 2."""
    objects = Keras2Objects(keras)
    configs = Keras2Configs(objects)
    return Framework(
        name="keras2",
        version=keras.__version__,
        backend=objects.backend.name,
        objects=objects,
        variables=Keras2Variables(objects),
        layers=Keras2Layers(objects),
        graphs=Keras2Graphs(objects),
        optimizers=Keras2Optimizers(objects),
        configs=configs,
        stock=Keras2Stock(objects, configs.serialise),
        seeds=Keras2Seeds(objects),
        symbols=Keras2Symbols(objects),
    )
