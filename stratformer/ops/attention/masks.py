"""The one meaning of a mask: nonzero = attend. An additive mask means the opposite, so it is refused."""

import torch
from torch import Tensor
from torch.library import register_fake

from stratformer.errors import InputError
from stratformer.ops.operators import operator


def as_bool(mask: Tensor) -> Tensor:
    """Signed masks have their values checked, for which a GPU waits."""
    return _checked(mask.detach()) if mask.dtype.is_signed else mask.bool()


# An op of its own, so that compiled networks run the check too.
@operator("check_mask")
def _checked(mask: Tensor) -> Tensor:
    attends = mask.bool().contiguous()
    additive = mask < 0
    if mask.is_floating_point():
        additive |= mask.frac() != 0  # which infinity and NaN are too
    if additive.any():
        found = f"holds {mask[additive][0].item():g}"
    elif mask.is_floating_point() and mask.numel() and not attends.any():
        found = "is all 0.0, which would hide every key"
    else:
        return attends
    raise InputError(
        f"mask {found}, so it looks additive, but a mask says who attends: True or 1 to attend, False or 0 to hide. "
        "Pass `mask == 0` instead, or give it as attn_bias to Attention, or as bias to sparse_attention."
    )


@register_fake(_checked)
def _(mask: Tensor) -> Tensor:
    return mask.new_empty(mask.shape, dtype=torch.bool)
