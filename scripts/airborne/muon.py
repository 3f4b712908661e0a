"""Momentum with orthogonalised updates (Jordan et al., 2024), for short runs. torch's own takes no convolutions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """For the weights of hidden convolutions only."""

    def __init__(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            update = _orthogonalised(_with_momentum(weight, self.state[weight]).flatten(1))
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.view(weight.shape), alpha=group["lr"])


class MuonAndAdam(torch.optim.AdamW):
    """For the optimiser slot: Muon for the matrices that decay, scaled to AdamW's steps, and AdamW for the rest."""

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, lr, fused=True)

    def step(self, closure: Callable[[], float] | None = None) -> Any:  # type: ignore[override]
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in (group for group in self.param_groups if group["weight_decay"]):
                for weight in (weight for weight in group["params"] if weight.grad is not None and len(weight) >= 8):
                    update = _with_momentum(weight, self.state[weight]).flatten(0, -2)
                    update = _orthogonalised(update.T).T if len(update) > update.shape[1] else _orthogonalised(update)
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update.reshape(weight.shape), alpha=0.2 * max(update.shape) ** 0.5 * group["lr"])
                    weight.grad = None  # so that AdamW passes over it
        super().step()
        return loss

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.optim.Optimizer.__setstate__(self, state)  # AdamW's would look for its own state in the matrices'


def _with_momentum(weight: Any, state: dict[str, Tensor]) -> Tensor:
    return weight.grad.lerp(state.setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.07), 0.93)


def _orthogonalised(matrix: Tensor) -> Tensor:
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix
