"""The same as `stratformer train`."""

import sys

from stratformer.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
