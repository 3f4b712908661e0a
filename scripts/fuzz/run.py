"""Fuzzes one of our own parsers with atheris.

python -m scripts.fuzz.run ply|pcd|text|las [--minutes 10]

The input of each failure is kept in build/fuzz/PARSER. Add it to FINDINGS in tests/io/test_fuzzing.py.
"""

import argparse
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["stratformer.io"]):
    from scripts.fuzz.targets import SUFFIXES, exercise, seeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parser", choices=list(SUFFIXES))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--keep-going", action="store_true", help="collect failures instead of stopping at the first")
    options = parser.parse_args()
    folder = Path("build", "fuzz", options.parser)
    for name in ("corpus", "scratch"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    path = folder / "scratch" / f"input{SUFFIXES[options.parser]}"
    with tempfile.TemporaryDirectory() as scratch:
        for index, seed in enumerate(seeds(options.parser, Path(scratch))):
            (folder / "corpus" / f"seed_{index}").write_bytes(seed)

    def attempt(data: bytes) -> None:
        try:
            exercise(path, data)
        except Exception as error:
            if not options.keep_going:
                raise
            place = traceback.extract_tb(error.__traceback__)[-1]
            kept = folder / f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}{path.suffix}"
            if not kept.exists() or len(data) < kept.stat().st_size:
                kept.write_bytes(data)

    warnings.simplefilter("ignore")
    limits = [f"-max_total_time={round(60 * options.minutes)}", "-timeout=60", "-rss_limit_mb=2048", "-max_len=4096"]
    atheris.Setup([sys.argv[0], str(folder / "corpus"), f"-artifact_prefix={folder}/", *limits], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
