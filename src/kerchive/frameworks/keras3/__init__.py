"""What is particular to Keras 3."""

from typing import Any

from kerchive.frameworks.framework import Framework
from kerchive.frameworks.keras3.configs import Keras3Configs
from kerchive.frameworks.keras3.graphs import Keras3Graphs
from kerchive.frameworks.keras3.layers import Keras3Layers
from kerchive.frameworks.keras3.objects import Keras3Objects
from kerchive.frameworks.keras3.optimizers import Keras3Optimizers
from kerchive.frameworks.keras3.seeds import Keras3Seeds
from kerchive.frameworks.keras3.stock import Keras3Stock
from kerchive.frameworks.keras3.variables import Keras3Variables


def create(keras: Any) -> Framework:
    """The adapters for an imported Keras 3."""
    # Each time, as it has the stand-ins, whose classes derive from this very Keras's.
    from kerchive.frameworks.keras3.symbols import Keras3Symbols

    objects = Keras3Objects(keras)
    configs = Keras3Configs(objects)
    return Framework(
        name="keras3",
        version=keras.__version__,
        backend=objects.backend.name,
        objects=objects,
        variables=Keras3Variables(objects),
        layers=Keras3Layers(objects),
        graphs=Keras3Graphs(objects),
        optimizers=Keras3Optimizers(objects),
        configs=configs,
        stock=Keras3Stock(objects, configs.serialise),
        seeds=Keras3Seeds(objects),
        symbols=Keras3Symbols(objects),
    )
