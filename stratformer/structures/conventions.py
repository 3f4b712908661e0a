"""The names that files commonly give to their annotations, most telling first."""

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
