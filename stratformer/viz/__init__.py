"""Self-contained HTML pages: a point-cloud viewer and the evaluation report."""

from stratformer.viz.report import write_report
from stratformer.viz.viewer import write_view

__all__ = ["write_report", "write_view"]
