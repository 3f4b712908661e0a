"""Many files at once: jobs, their records, and the products made of their labels."""

from typing import TYPE_CHECKING

from stratformer._lazy import lazy_names

if TYPE_CHECKING:
    from stratformer.survey.batch import predict_files
    from stratformer.survey.status import read_status

__all__ = ["predict_files", "read_status"]

# Reading records loads no model code.
__getattr__ = lazy_names(__name__, predict_files="batch", read_status="status")
