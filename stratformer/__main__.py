"""`python -m stratformer` runs the `stratformer` command."""

import sys

from stratformer.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
