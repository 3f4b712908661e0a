import pytest
import torch

from stratformer.errors import InputError
from stratformer.ops import rotate_qk


def test_halves_turn_as_complex_numbers_and_values_stay():
    torch.manual_seed(0)
    qkv, positions = torch.randn(5, 3, 2, 18).double(), 9 * torch.randn(5, 3).double()
    turned = rotate_qk(qkv, positions, 100)
    before, after = (torch.complex(*x[:, :2].unflatten(3, (3, 2, 3)).unbind(4)) for x in (qkv, turned))
    angles = positions[:, None, None, :, None] * 100 ** (-torch.arange(3).double() / 3)
    torch.testing.assert_close(after, before * torch.exp(1j * angles))
    assert torch.equal(turned[:, 2], qkv[:, 2])


def test_a_head_that_three_axes_cannot_share_is_refused():
    with pytest.raises(InputError, match="multiple of 6"):
        rotate_qk(torch.zeros(5, 3, 2, 16), torch.zeros(5, 3), 100)
