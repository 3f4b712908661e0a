"""An additive mask hides what a mask of ours shows, so every layer and op refuses one."""

import pytest
import torch

from stratformer.layers import Attention, LSHSelfAttention
from stratformer.ops import AttentionPattern, sparse_attention

X, OFFSETS = torch.linspace(-1, 1, 32).view(4, 8), torch.tensor([0, 4])
PAIRS = AttentionPattern.from_offsets(torch.tensor([0, 1]), OFFSETS)
CALLS = {
    "keys": lambda mask: Attention(dim=8)(X[None], mask=mask[None]),
    "pairs": lambda mask: Attention(dim=8)(X[None], mask=mask.expand(1, 1, 4, 4)),
    "packed": lambda mask: Attention(dim=8)(X, mask=mask, offsets=OFFSETS),
    "lsh": lambda mask: LSHSelfAttention(8)(X[None], mask[None]),
    "op": lambda mask: sparse_attention(X[:1, None], X[:, None], X[:, None], PAIRS, mask=mask),
}
ADDITIVE = {
    "-inf": torch.tensor([0, 0, -torch.inf, 0]),
    "lowest half": torch.tensor([0, 0, 0, torch.finfo(torch.float16).min]).half(),
    "integers": torch.tensor([0, 0, 0, -10_000]),
    "nothing hidden": torch.zeros(4),
    "slopes": torch.tensor([0, 0.25, 0.5, 0.75]),
}


@pytest.mark.parametrize("mask", ADDITIVE.values(), ids=ADDITIVE)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_additive_mask_is_refused(call, mask):
    with pytest.raises(ValueError, match="attn_bias"):
        call(mask)


def test_a_compiled_layer_refuses_it_too():
    layer = torch.compile(Attention(dim=8), fullgraph=True, backend="eager")
    with pytest.raises(ValueError, match="attn_bias"):
        layer(X[None], mask=ADDITIVE["-inf"][None])
