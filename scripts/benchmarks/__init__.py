"""The parts of scripts/benchmark.py. None of this ships in the package."""
