"""From one level to the next coarser one, and back."""

from torch import Tensor, nn

from stratformer.layers.linear import NormLinear
from stratformer.ops.fused.pooling import neighbour_max, neighbour_sum
from stratformer.structures.hierarchy import Level


class Down(nn.Module):
    """Projects the finer level, then takes each channel's maximum over a coarse point's neighbours."""

    def __init__(self, fine_channels: int, coarse_channels: int) -> None:
        super().__init__()
        self.fine = NormLinear(fine_channels, coarse_channels, bias=False)

    def forward(self, fine: Tensor, coarse_level: Level) -> Tensor:
        assert coarse_level.down is not None
        return neighbour_max(self.fine(fine), coarse_level.down)


class Up(nn.Module):
    """Adds the projected coarser level, interpolated by inverse distance, to the projected skip connection."""

    def __init__(self, coarse_channels: int, fine_channels: int) -> None:
        super().__init__()
        self.skip = NormLinear(fine_channels, fine_channels)
        self.coarse = NormLinear(coarse_channels, fine_channels)

    def forward(self, coarse: Tensor, skip: Tensor, fine_level: Level) -> Tensor:
        assert fine_level.up is not None and fine_level.up_weights is not None
        return self.skip(skip, residual=neighbour_sum(self.coarse(coarse), fine_level.up, fine_level.up_weights))
