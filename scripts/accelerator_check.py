"""Test, train, resume, export, time and profile on the GPU that is here, in at most ten minutes:

    python scripts/accelerator_check.py [--out DIR] [--minutes N]

It goes on past a failure. docs/accelerators.md says what it writes.
"""

from accelerators.check import app

if __name__ == "__main__":
    app()
