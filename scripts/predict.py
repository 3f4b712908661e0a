"""The same as `stratformer predict`."""

import sys

from stratformer.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
