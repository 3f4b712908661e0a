"""How far an object can be trusted.

A query's own score is learned on the training scenes, where nearly every mask is right, so it is high for all. What
gives a wrong object away is what the rest of the output says about it.
"""

import numpy as np
import torch

from stratformer.checkpoint.settings import InstanceSettings

USUAL = InstanceSettings()
_SAFE_SIZE = 5  # times the smallest object allowed


def overlaps(masks: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`masks @ others.T` on torch's threads. NumPy's would go on spinning, and halve the speed of the next frame."""
    with torch.autocast("cpu", enabled=False):
        return (torch.from_numpy(masks).float() @ torch.from_numpy(others).float().T).numpy()


def object_scores(
    scores: np.ndarray, instance: np.ndarray, masks: np.ndarray, xyz: np.ndarray, centres: np.ndarray | None, least: int
) -> np.ndarray:
    """The queries' `scores` [M], lowered by the signs of an error, but not below the usual threshold of an object.

    Args:
        instance: [n], each voxel's object or -1.
        masks: [C, n], the probabilities of all candidates.
        centres: [n, 3], where each voxel places its object's centre, if the model has such votes.
        least: the voxels of the smallest object allowed.
    """
    rows = np.flatnonzero(instance >= 0)
    members = (instance[rows] == np.arange(len(scores))[:, None]).astype(np.float32)
    sizes = members.sum(axis=1)
    # The masks that reach into a right object are crisp, and are that object.
    common = overlaps(members, masks[:, rows])
    trust = (common**2 / (sizes[:, None] + masks.sum(axis=1) - common)).sum(axis=1) / common.sum(axis=1).clip(1e-6)
    if centres is not None:  # Merged objects vote for two centres, and a fragment for one outside it.
        middles = (np.einsum("mn,na->ma", members, xyz[rows]) / sizes[:, None])[instance[rows]]
        misses, radii = (np.einsum("mn,na->m", members, (places[rows] - middles) ** 2) for places in (centres, xyz))
        trust *= radii / (radii + misses + 1e-12)
    trust *= np.sqrt(np.minimum(sizes / (_SAFE_SIZE * least), 1))
    return scores - (1 - trust) * np.maximum(scores - USUAL.min_score, 0)
