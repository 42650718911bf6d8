"""Measure the trainer against its baselines: python scripts/benchmark.py [--only NAME] [--out DIR] [--trace]"""

from benchmarks.main import app

if __name__ == "__main__":
    app()
