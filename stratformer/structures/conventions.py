"""The names that files commonly give to their annotations, most telling first, and those of LAS's class codes."""

LABEL_FIELDS = (
    "label",
    "labels",
    "semantic",
    "semantic_label",
    "semantic_id",
    "sem",
    "class",
    "class_id",
    "category",
    "segment",
    "classification",
)
INSTANCE_FIELDS = ("instance", "instances", "instance_id", "instance_label", "inst", "object_id", "tree_id")
ASPRS_NAMES = {
    0: "never classified",
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    9: "water",
    10: "rail",
    11: "road",
    13: "guard wire",
    14: "conductor",
    15: "tower",
    16: "insulator",
    17: "bridge deck",
    18: "high noise",
}
