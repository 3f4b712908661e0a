"""Time of labelling a LAZ file with the `airborne` model, against reading and writing it with laspy.

python scripts/benchmarks/airborne.py FILE.laz

Both run in turns in one process, so start-up is left out. large_files.py makes large files, and measures memory.
"""

import argparse
import tempfile
from pathlib import Path

import laspy
from harness import Comparison, print_table, time_in_turns

from stratformer import Predictor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--checkpoint", default="airborne")
    options = parser.parse_args()
    predictor = Predictor(options.checkpoint)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "labelled.laz"
        work = {
            "ours": lambda: predictor.predict_file(options.file, output, classification=True, overwrite=True),
            "laspy": lambda: laspy.read(options.file).write(output),
        }
        times = time_in_turns(work, rounds=3)
    print_table([Comparison(options.file.name, "laspy, reading and writing", times["ours"], times["laspy"], "ms")])
    print(f"ours / laspy: {times['ours'] / times['laspy']:.1f}")


if __name__ == "__main__":
    main()
