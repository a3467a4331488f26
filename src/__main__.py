"""`python -m compile_once`, which is how torchrun can start the command."""

import sys

from .cli.main import main

if __name__ == "__main__":
    sys.exit(main())
