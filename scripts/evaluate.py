"""The same as `stratformer evaluate`."""

import sys

from stratformer.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
