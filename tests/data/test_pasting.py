import copy
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from stratformer.data.augment.pasting import PasteObjects
from stratformer.data.points import Points
from stratformer.errors import InputError

STEP, FLOOR = 0.02, -1.0
PLAIN = {"count": (1, 1), "scale": (1, 1), "stretch": 0.0, "touching": 0.0, "stacked": 0.0}


def grid(*sides):
    axes = [np.arange(0, side + STEP / 2, STEP) for side in sides]
    return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)


def room(size, label=1, floor=FLOOR):
    """A box of this size on a floor, which a sensor at the origin looks down on."""
    solid = grid(*size)
    box = solid[((solid < STEP / 2) | (solid > np.array(size) - STEP / 2)).any(1)] + [1.9, -0.1, floor]
    xyz = np.concatenate([grid(2, 2, 0) + np.array([1, -1, floor]), box])
    instances = np.repeat([-1, 5], [len(xyz) - len(box), len(box)])
    colour = np.full((len(xyz), 3), label / 4, dtype=np.float32)
    return Points(xyz, {"colour": colour}, None, np.where(instances < 0, 0, label), instances, instances + 1)


SCENE, DONOR = room((0.3, 0.3, 0.2)), room((0.2, 0.2, 0.3), label=2, floor=-1.2)


def paste(seed, scene=SCENE, donor=DONOR, **options):
    return PasteObjects(**PLAIN | options)(scene, np.random.default_rng(seed), lambda rng: donor)


def gap_to_own_object(points):
    return cKDTree(points.xyz[points.labels == 1]).query(points.xyz[points.labels == 2])[0].min()


@pytest.mark.parametrize("seed", range(5))
def test_objects_rest_apart_touch_or_stack(seed):
    apart, touching, stacked = paste(seed), paste(seed, touching=1.0), paste(seed, stacked=1.0)
    assert 0 < gap_to_own_object(touching) < min(2 * STEP, gap_to_own_object(apart))
    for points, base in ((apart, FLOOR), (touching, FLOOR), (stacked, FLOOR + 0.2)):
        heights = points.xyz[points.labels == 2, 2]
        assert (heights.min(), heights.max()) == pytest.approx((base, base + 0.3))


def test_pasted_objects_keep_their_class_get_new_ids_and_displace_the_floor():
    before = copy.deepcopy((SCENE, DONOR))
    points = paste(0, count=(3, 3), recolour=0.0)
    pasted = points.labels == 2
    assert len(set(points.instances[pasted]) - {5, -1}) == 3
    assert not set(points.superpoints[pasted]) & set(points.superpoints[~pasted])
    assert (points.attributes["colour"][pasted] == 0.5).all()
    assert (points.labels == 0).sum() < (SCENE.labels == 0).sum() - 100
    for old, new in zip(before, (SCENE, DONOR), strict=True):
        assert np.array_equal(old.xyz, new.xyz) and np.array_equal(old.instances, new.instances)
    assert np.array_equal(paste(0, count=(3, 3), recolour=0.0).xyz, points.xyz)


@pytest.mark.parametrize("unit", [1.0, 1000.0])
@pytest.mark.parametrize("seed", range(3))
def test_the_supporting_plane_may_lie_any_way_in_any_unit(seed, unit):
    turn, donor_turn = Rotation.random(2, seed).as_matrix()
    scene, donor = replace(SCENE, xyz=unit * SCENE.xyz @ turn.T), replace(DONOR, xyz=unit * DONOR.xyz @ donor_turn.T)
    points = paste(seed, scene, donor, up="plane")
    heights = (points.xyz @ turn)[points.labels == 2, 2] / unit
    assert (heights.min(), heights.max()) == pytest.approx((FLOOR, FLOOR + 0.3))


def test_a_single_view_loses_what_the_pasted_object_hides():
    floor = SCENE.take(SCENE.instances < 0)
    points = paste(1, room((0.02, 0.02, 0.02)), single_view=True)  # the small box draws it to the middle
    centre = points.xyz[points.labels == 2].mean(0)
    behind = centre * FLOOR / centre[2]  # where the ray through the object meets the floor
    ground = cKDTree(points.xyz[points.labels == 0])
    assert cKDTree(floor.xyz).query(behind)[0] < STEP < 2 * STEP < ground.query(behind)[0]
    assert ground.query(np.append(centre[:2] * 0.85, FLOOR))[0] < STEP


def test_leaning_objects_still_reach_the_ground():
    heights = (points := paste(0, leaning=1.0, tilt=40.0)).xyz[points.labels == 2, 2]
    assert heights.min() == pytest.approx(FLOOR)
    assert (heights < FLOOR + 1e-6).sum() < 5


def test_scenes_pass_through_where_there_is_nothing_to_paste_or_to_stand_on():
    floor, box = SCENE.take(SCENE.instances < 0), SCENE.take(SCENE.instances >= 0)
    speck = replace(DONOR, xyz=np.zeros_like(DONOR.xyz))
    for scene, donor in ((SCENE, floor), (box, DONOR), (replace(SCENE, instances=None), DONOR), (SCENE, speck)):
        for up in ("axis", "plane"):
            assert paste(0, scene, donor, up=up) is scene


@pytest.mark.parametrize("option", [{"count": 3}, {"count": (2, 1)}, {"up": "y"}, {"touching": 0.7, "stacked": 0.7}])
def test_bad_settings_are_named(option):
    with pytest.raises(InputError, match=next(iter(option))):
        PasteObjects(**option)
