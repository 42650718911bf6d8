"""Train the learning suite on the defaults: python scripts/suite.py [TASK ...] [key=value ...] [--quick] [--seeds N]"""

from learning.main import app

if __name__ == "__main__":
    app()
