"""What sets the published networks apart, besides their sizes."""

from dataclasses import dataclass, replace
from typing import Literal

VariantName = Literal["ptv3", "ptv3_2023", "ptv3_rpe", "sonata", "utonia", "litept"]


@dataclass(frozen=True)
class Variant:
    """A wiring.

    Attributes:
        pretrained_style: a linear stem, LayerNorm throughout and small initial weights. Otherwise the stem is a
            convolution, and it and the transitions have BatchNorm.
        curve_margin: a curve spans a scene's voxels and this many more.
        rotary: what rotary positions turn by: the mean of a voxel's "points", or its whole-numbered "voxels".
        rotary_base: the default base of their frequencies.
        position_table: a learned bias for each difference of voxels.
        convolves_skip: a decoder level's first block convolves the skip connection alone.
        convolves_last_term: later blocks convolve what the MLP before them added, as the code of 2023 did.
        separate_blocks: a level has either convolutions or attention.
    """

    pretrained_style: bool = False
    curve_margin: int = 1
    rotary: Literal["points", "voxels"] | None = None
    rotary_base: float = 0.0
    position_table: bool = False
    convolves_skip: bool = False
    convolves_last_term: bool = False
    separate_blocks: bool = False


_PTV3_2023 = Variant(curve_margin=0, convolves_skip=True, convolves_last_term=True)
VARIANTS = {
    "ptv3": Variant(curve_margin=0, convolves_skip=True),
    "ptv3_2023": _PTV3_2023,
    "ptv3_rpe": replace(_PTV3_2023, position_table=True),
    "sonata": Variant(pretrained_style=True),
    "utonia": Variant(pretrained_style=True, rotary="points", rotary_base=10.0),
    "litept": Variant(rotary="voxels", rotary_base=100.0, separate_blocks=True),
}
