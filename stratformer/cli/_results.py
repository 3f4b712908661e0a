"""The files that `evaluate` and `score` write."""

from pathlib import Path

from stratformer.evaluation.scores import Evaluation
from stratformer.viz import write_report


def write_results(evaluation: Evaluation, folder: Path, split: str | None, checkpoint: str | list[str] | None) -> None:
    metrics = evaluation.write(folder / "metrics.json", split, checkpoint)
    write_report(folder / "report.html", metrics, metrics["details"]["confusion"], evaluation.classes.names)
    print(f"Wrote {folder / 'metrics.json'} and {folder / 'report.html'}")
