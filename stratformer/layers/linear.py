"""Linear layers as the backbone initialises them, alone and after a LayerNorm."""

from torch import Tensor, nn

from stratformer.ops.fused.dense import fused_linear

INITIAL_STD = 0.02


class Linear(nn.Linear):
    """`nn.Linear` on [N, in] that can add its result, times a factor per row, to a residual in the same pass."""

    def reset_parameters(self) -> None:
        nn.init.trunc_normal_(self.weight, std=INITIAL_STD)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, features: Tensor, residual: Tensor | None = None, row_scale: Tensor | None = None) -> Tensor:
        return fused_linear(features, self.weight, self.bias, residual=residual, row_scale=row_scale)


class NormLinear(nn.Module):
    """residual + Linear(LayerNorm(features)), without storing the normalised rows."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(in_channels)
        self.linear = Linear(in_channels, out_channels, bias=bias)

    def forward(self, features: Tensor, residual: Tensor | None = None) -> Tensor:
        norm = self.norm.weight, self.norm.bias
        return fused_linear(features, self.linear.weight, self.linear.bias, norm=norm, residual=residual)
