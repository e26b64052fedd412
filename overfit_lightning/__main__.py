import sys

from overfit_lightning.cli import main

if __name__ == "__main__":
    sys.exit(main())
