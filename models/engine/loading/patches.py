"""Runs a vision tower's patch embedding as the linear layer that it is. cuDNN is slow at it, on Blackwell above all."""

from torch import Tensor, nn


class PatchEmbedding(nn.Conv3d):
    def forward(self, input: Tensor) -> Tensor:
        if input.shape[1:] != self.weight.shape[1:]:  # the patches have not been cut out
            return super().forward(input)
        return nn.functional.linear(input.flatten(1), self.weight.flatten(1), self.bias)[..., None, None, None]


def run_as_linear_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Conv3d and module.padding == (0, 0, 0) and module.dilation == (1, 1, 1):
            module.__class__ = PatchEmbedding  # which the tower's copies inherit
            vars(module).pop("forward", None)  # the convolution's own, which accelerate leaves on a model that it split
