"""A layer that needs a GPU, and so is no case of the zoo."""

from zoo.base import layers


class Native(layers.Layer):
    """Has PyTorch's own objects on both devices."""

    def __init__(self, device, *, draws=False):
        import torch

        super().__init__()
        self.gain = torch.nn.Parameter(torch.full((4,), 2.0, device=device))
        self.shift = torch.ones(4, device=device)
        self.lengths = torch.arange(4)
        self.generator = torch.Generator(device) if draws else None

    def call(self, x):
        return x * self.gain + self.shift + int(self.lengths.numpy().sum())

    def compute_output_shape(self, shape):
        return shape
