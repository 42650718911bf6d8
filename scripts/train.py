"""Train a policy: python scripts/train.py [CONFIG] [key=value ...] [--run-dir DIR] [--resume]

The same as `jaxrl train`.
"""

import sys

from jaxrl.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
