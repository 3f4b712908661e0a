"""Several checkpoints side by side: in plain words, as a page and as a spreadsheet."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stratformer.evaluation.intervals import FEWEST_SCENES, Estimate, Resampled
from stratformer.evaluation.scores import Evaluation
from stratformer.evaluation.tables import format_table, write_csv
from stratformer.viz.report_parts import CLASS_HEADINGS, Table, figure, heading, link, percent, write_tables

COMPARISON_FILES = ("comparison.csv", "comparison.html")
_INTERVALS = "In brackets the 95% interval, from a bootstrap over scenes."


@dataclass(frozen=True)
class Result:
    """One row of a comparison.

    Attributes:
        metrics: the content of its metrics.json, which lies in `folder`, if anywhere.
        settings: by dotted name, how it was trained and applied. `seed` is there only if the others are complete.
        group: its training run's group in W&B.
    """

    name: str
    evaluation: Evaluation
    metrics: dict[str, Any]
    folder: Path | None
    settings: Mapping[str, Any]
    group: str | None = None


class Comparison:
    """Results against the first of them. Folds, which are on different scenes, are only listed.

    Attributes:
        rows: the rows of comparison.csv, one per result.
    """

    def __init__(self, results: Sequence[Result], paired: bool = True) -> None:
        self.results, self._paired = results, paired
        self._first = first = results[0].evaluation
        self._names = [name for name in first.names if all(name in result.metrics for result in results)]
        self._main = "object_f1" if "object_f1" in self._names else "miou"
        self._groups = _seed_groups(results) if paired else []
        keys = dict.fromkeys(key for result in results for key in result.settings)
        self._differing = [key for key in keys if len({repr(r.settings.get(key)) for r in results if r.settings}) > 1]
        together = Resampled([result.evaluation for result in results], self._names) if paired else None
        self.rows = [self._row(number, together) for number in range(len(results))]

    def summary(self) -> str:
        """The table and the verdicts, for a terminal."""
        rows = [
            [f"#{number} {row['checkpoint']}", row["protocol"], *(figure(name, row[name]) for name in self._names)]
            for number, row in enumerate(self.rows)
        ]
        table = format_table(["checkpoint", "protocol", *map(heading, self._names)], rows)
        return "\n".join([table, "", *self._sentences()])

    def write(self, folder: Path) -> None:
        spreadsheet, page = (folder / name for name in COMPARISON_FILES)
        write_csv(spreadsheet, self.rows)
        facts = [f"{len(self._first.scenes):,} scenes, the same for all"] if self._paired else []
        write_tables(page, "Comparison", facts, self._sentences(), self._tables(folder))

    def _row(self, number: int, together: Resampled | None) -> dict[str, Any]:
        result = self.results[number]
        metrics, points = result.metrics, sum(facts["points"] for facts in result.evaluation.facts.values())
        row = {"checkpoint": result.name, "protocol": metrics["protocol"], **{n: metrics[n] for n in self._names}}
        row |= {
            "scenes": len(metrics["scenes"]),
            "microseconds_per_point": 1e6 * result.evaluation.seconds / max(points, 1),
        }
        resampled = together or Resampled([result.evaluation], self._names)
        group = next((group for group in self._groups if number in group), None)
        row |= {"group": self._groups.index(group)} if group else {}

        def add(column: str, name: str, runs: list[int], base: list[int]) -> None:
            score = resampled.score(name, runs if together else [0])
            row.update(zip((column, f"{column}_low", f"{column}_high"), score, strict=True))
            if together and runs != base:
                difference = together.difference(name, runs, base)
                row.update(zip((f"{column}_difference{end}" for end in ("", "_low", "_high")), difference, strict=True))
                row[f"{column}_verdict"] = together.verdict(difference, self._first.higher_is_better(name))

        for name in self._names:
            add(name, name, [number], [0])
            if group:
                add(f"{name}_group", name, group, self._groups[0])
                row[f"{name}_group_spread"] = resampled.spread(name, group)
        if together and number:
            gains = np.array(self._by_scene(number), float) - np.array(self._by_scene(0), float)
            row |= {"wins": int((gains > 0).sum()), "losses": int((gains < 0).sum()), "ties": int((gains == 0).sum())}
        row |= {f"iou/{name}": value for name, value in metrics["iou"].items()}
        row |= {f"setting/{key}": _cell(result.settings.get(key)) for key in self._differing if result.settings}
        return {**row, "note": metrics["details"]["note"]}

    def _by_scene(self, number: int) -> list[float | None]:
        return [scores[self._main] for scores in self.results[number].metrics["scenes"].values()]

    def _sentences(self) -> list[str]:
        name, rows = self._main, self.rows
        notes = [
            f"{_numbers([number for number, row in enumerate(rows) if row['note'] == note])}: {note}"
            for note in dict.fromkeys(row["note"] for row in rows if row["note"])
        ]
        if not self._paired:
            pooled = f"Pooled {heading(name)}: {_interval(rows[-1], name, name)}. {_INTERVALS}"
            return [pooled, "The folds are on different scenes, so their rows do not rank the checkpoints.", *notes]
        lines, verdicts, scenes = [], set(), len(self._first.scenes)
        base, *others = self._groups or [[number] for number in range(len(rows))]
        for name in dict.fromkeys([self._main, "miou"]):
            column = f"{name}_group" if self._groups else name
            for group in (group for group in self._groups if len(group) > 1):
                mean, spread = (figure(name, rows[group[0]][key]) for key in (column, f"{column}_spread"))
                lines.append(
                    f"{_numbers(group)} differ only by seed: {heading(name)} is {mean} on average, "
                    f"with a standard deviation of {spread}."
                )
            for runs in others:
                row = rows[runs[0]]
                verdicts.add(row[f"{column}_verdict"])
                wins = f" It wins on {row['wins']} scenes and loses on {row['losses']}." * (column == self._main)
                gain = _gain(row, column, name)
                lines.append(f"{heading(name)} of {_numbers(runs)} against {_numbers(base)}: {gain}.{wins}")
        if "too few scenes to tell" in verdicts:
            lines.append(f"Fewer than {FEWEST_SCENES} labelled scenes are too few to tell a difference from luck.")
        if "could be luck" in verdicts:
            few = f"{scenes} scenes" + " and these seeds" * bool(self._groups)
            lines.append(f"Where the interval holds 0, {few} are too few to tell so small a difference from luck.")
        if not self._groups and verdicts & {"better", "worse"}:
            lines.append("That holds for these very weights. To judge a setting, compare a few seeds of each.")
        return [*lines, *notes]

    def _tables(self, folder: Path) -> list[Table]:
        rows, results, names, main = self.rows, self.results, self._names, heading(self._main)
        columns = ["", *(f"#{number}" for number in range(len(rows)))]
        reports = [((result.folder or folder) / "report.html").relative_to(folder).as_posix() for result in results]
        listed = [
            [label, link(row["checkpoint"], report), row["protocol"], f"{row['microseconds_per_point']:.3g}"]
            for label, row, report in zip(columns[1:], rows, reports, strict=True)
        ]
        scores = [[heading(name), *(_interval(row, name, name) for row in rows)] for name in names]
        gains = [[heading(name), *(_gain(row, name, name) for row in rows[1:])] for name in names if self._paired]
        seeds = [
            [heading(name), *(_seeds(rows[group[0]], name) for group in self._groups)] for name in names if self._groups
        ]
        details = [{**result.metrics["details"], "iou": result.metrics["iou"]} for result in results]
        classes = [
            [f"{label}: {title}", *(percent(own[key].get(label)) for own in details)]
            for key, title in CLASS_HEADINGS.items()
            if key != "acc" and all(key in own for own in details)
            for label in self._first.classes.names
            if any(own[key][label] is not None for own in details)
        ]
        scenes = []
        if self._paired:
            scenes = [[key, "", *(str(row[key]) for row in rows[1:])] for key in ("wins", "losses", "ties")]
            each = zip(results[0].metrics["scenes"], *map(self._by_scene, range(len(rows))), strict=True)
            scenes += [[scene, *map(percent, values)] for scene, *values in each]
        settings = [[key, *(str(row.get(f"setting/{key}", "")) for row in rows)] for key in self._differing]
        timing = "Time is that of this evaluation, reading included. A name opens its report."
        return [
            Table("Checkpoints", timing, ["", "Checkpoint", "Protocol", "\u00b5s per point"], listed, "text"),
            Table("Scores", _INTERVALS, columns, scores, "intervals"),
            Table("Differences from #0", f"Paired by scene. {_INTERVALS}", ["", *columns[2:]], gains, "intervals"),
            Table(
                "Runs that differ only by seed",
                "Mean \u00b1 standard deviation, then the difference from the first group, which allows for both luck "
                "with scenes and luck with seeds.",
                ["", *map(_numbers, self._groups)],
                seeds,
            ),
            Table("Settings that differ", "", columns, settings, "text"),
            Table("Classes", "Scores in percent.", columns, classes),
            Table("Scenes", f"Wins against #0, then each scene's {main}.", columns, scenes),
        ]


def _seed_groups(results: Sequence[Result]) -> list[list[int]]:
    """The results by recipe, or nothing if no recipe was run with several seeds."""
    recipes: dict[str, list[int]] = {}
    for number, result in enumerate(results):
        recipe = _cell({**result.settings, "seed": None}) if "seed" in result.settings else str(number)
        recipes.setdefault(recipe, []).append(number)
    groups = []
    for group in recipes.values():  # Two checkpoints of one run are no two seeds.
        distinct = len({results[number].settings.get("seed") for number in group}) == len(group)
        groups += [group] if distinct else [[number] for number in group]
    return groups if len(groups) < len(results) else []


def _cell(setting: Any) -> Any:
    """A number or a text as it is, and anything else as JSON."""
    if type(setting) in (str, int, float):
        return setting
    return json.dumps(setting, ensure_ascii=False, sort_keys=True, default=str)


def _numbers(runs: list[int]) -> str:
    return ", ".join(f"#{number}" for number in runs)


def _interval(row: Mapping[str, Any], column: str, name: str, sign: str = "") -> str:
    estimate = Estimate(*(row[f"{column}{end}"] for end in ("", "_low", "_high")))
    value, low, high = (figure(name, part, sign) for part in estimate)
    return value if np.isnan(estimate.low) else f"{value} [{low}, {high}]"


def _gain(row: Mapping[str, Any], column: str, name: str) -> str:
    return f"{_interval(row, f'{column}_difference', name, '+')}, {row[f'{column}_verdict']}"


def _seeds(row: Mapping[str, Any], name: str) -> str:
    column = f"{name}_group"
    mean = f"{figure(name, row[column])} \u00b1 {figure(name, row[f'{column}_spread'])}".removesuffix(" \u00b1 -")
    return f"{mean}; {_gain(row, column, name)}" if f"{column}_verdict" in row else mean
