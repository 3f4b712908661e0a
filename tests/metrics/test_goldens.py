import numpy as np
import pytest
import scipy.sparse

from stratformer.metrics import InstanceAP, PanopticQuality

AP_INPUTS = ("pred_masks", "pred_classes", "pred_scores", "gt_semantic", "gt_instance")
PQ_INPUTS = ("pred_semantic", "pred_instance", "gt_semantic", "gt_instance")


def scenes_of(golden, case, names):
    return [[golden[f"c{case}_s{j}_{name}"] for name in names] for j in range(golden[f"c{case}_num_scenes"])]


def assert_matches(scores, golden, case, names):
    for ours, theirs in names.items():
        np.testing.assert_allclose(scores[ours], golden[f"c{case}_{theirs}"], rtol=0, atol=1e-9, err_msg=ours)


@pytest.mark.filterwarnings("ignore:AP is undefined")
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("case", range(14))
def test_average_precision_matches_the_scannet_evaluator(shared, case, layout):
    golden = np.load(shared / "golden/scannet_ap.npz")
    metric = InstanceAP(18)
    for masks, *rest in scenes_of(golden, case, AP_INPUTS):
        metric.update(layout(masks), *rest)
    means = {name: f"mean_{name}" for name in ("ap", "ap50", "ap25")}
    assert_matches(metric.compute(), golden, case, means | {f"class_{n}": n for n in means} | {"table": "ap_table"})


@pytest.mark.filterwarnings("ignore:PQ counts no misses")
@pytest.mark.parametrize("case", range(8))
def test_panoptic_quality_matches_the_semantic_kitti_evaluator(shared, case):
    golden = np.load(shared / "golden/panoptic.npz")
    metric = PanopticQuality(8, np.flatnonzero(golden["is_thing"]).tolist(), int(golden[f"c{case}_min_points"]))
    for scene in scenes_of(golden, case, PQ_INPUTS):
        metric.update(*scene)
    means = {name: f"mean_{name}" for name in ("pq", "sq", "rq")}
    same = {name: name for name in ("iou", "tp", "fp", "fn", "pq_dagger")}
    assert_matches(metric.compute(), golden, case, means | {f"class_{name}": name for name in means} | same)
