"""The authors' released files, and what they were trained with that their tensors do not show."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from stratformer.models.backbones.serialized.pointcept import from_pointcept_weights
from stratformer.models.semantic import SemanticSegmenter
from stratformer.ops.spatial.curves import CURVES
from stratformer.settings import require

_SCANNET, _NUSCENES = {"kind": "scannet"}, {"kind": "nuscenes"}
_SWEEP = ({"kind": "xyz", "origin": "file"}, {"kind": "intensity", "full": 255})


@dataclass(frozen=True)
class Release:
    """A file in a Hugging Face repository.

    Attributes:
        voxel_size, features, dataset: as in the `data` config, in metres. The data set gives the classes.
        settings: further arguments of `from_pointcept_weights`.
        head: the file of an encoder's linear head, if one was released.
    """

    repository: str
    file: str
    licence: str
    variant: str
    voxel_size: float
    features: tuple[Any, ...]
    dataset: Mapping[str, Any]
    settings: Mapping[str, Any] = field(default_factory=dict)
    head: str | None = None

    def model(self, weights: Mapping[str, Any], config: Mapping[str, Any]) -> SemanticSegmenter:
        """`config` is that which an encoder's file holds."""
        sizes = set(config.get("enc_patch_size") or [self.settings.get("patch_size", 1024)])
        require(
            len(sizes) == 1
            and set(config.get("order", CURVES)) == set(CURVES)
            and set(config.get("stride", [2])) == {2},
            "its config has unequal patch sizes, other curves or strides other than 2, which no released file has",
        )
        settings = {**self.settings, "patch_size": sizes.pop(), "heads": config.get("enc_num_head")}
        settings["rope_base"] = config.get("rope_base") if self.variant == "utonia" else None
        return from_pointcept_weights(weights, variant=self.variant, voxel_size=self.voxel_size, **settings)


def _trained(name: str, variant: str, dataset: Mapping[str, Any], **settings: Any) -> tuple[str, Release]:
    source = ("prs-eth/LitePT", "not stated for the weights; the code is MIT")
    repository, licence = source if variant == "litept" else ("Pointcept/PointTransformerV3", "MIT")
    indoors = 0.02, ("colour" if variant == "litept" else "signed_colour", "surface_normals")
    voxel_size, features = (0.05, _SWEEP) if dataset is _NUSCENES else indoors
    file = f"{name}/model/model_best.pth"
    return name, Release(repository, file, licence, variant, voxel_size, features, dataset, settings)


def _encoder(repository: str, name: str, has_head: bool = False, scale: float = 1, origin: str = "centre") -> Release:
    """The authors scale coordinates to fit voxels of 1 cm. We keep metres, and scale the voxels instead."""
    features = (
        {"kind": "xyz", "origin": origin, "scale": scale},
        {"kind": "colour", "optional": True},
        "surface_normals",
    )
    release = Release(repository, f"{name}.pth", "CC-BY-NC-4.0 (no commercial use)", "sonata", 0.02, features, _SCANNET)
    if name == "utonia":
        release = replace(release, variant="utonia", settings={"rope_voxel": 0.01})
    head = f"{name}_linear_prob_head_sc.pth" if has_head else None
    return replace(release, voxel_size=0.02 if scale == 1 else round(0.01 / scale, 6), head=head)


RELEASES = dict(
    [
        _trained("scannet-semseg-pt-v3m1-0-base", "ptv3_2023", _SCANNET),
        _trained("scannet200-semseg-pt-v3m1-0-base", "ptv3_2023", {**_SCANNET, "num_classes": 200}),
        _trained("s3dis-semseg-pt-v3m1-0-rpe", "ptv3_rpe", {"kind": "s3dis"}, patch_size=128),
        _trained("nuscenes-semseg-pt-v3m1-0-base", "ptv3_2023", _NUSCENES),
        _trained("scannet-semseg-litept-small-v1m1", "litept", _SCANNET),
        _trained("nuscenes-semseg-litept-small-v1m1", "litept", _NUSCENES),
    ],
    sonata=_encoder("facebook/sonata", "sonata", has_head=True),
    sonata_small=_encoder("facebook/sonata", "sonata_small"),
    concerto_small=_encoder("Pointcept/Concerto", "concerto_small"),
    concerto_base=_encoder("Pointcept/Concerto", "concerto_base"),
    concerto_large=_encoder("Pointcept/Concerto", "concerto_large", has_head=True),
    concerto_large_outdoor=_encoder("Pointcept/Concerto", "concerto_large_outdoor", scale=0.2, origin="file_centred"),
    utonia=_encoder("Pointcept/Utonia", "utonia", has_head=True, scale=0.5),
    utonia_outdoor=_encoder("Pointcept/Utonia", "utonia", scale=0.2, origin="file"),
)
