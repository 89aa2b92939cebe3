"""The entry point of `python -m foveal` and of the `foveal` script."""

import sys

from foveal.cli import main

if __name__ == "__main__":
    sys.exit(main())
