"""Building Python environments, and reading what they report.

With `env.python` this package runs in the simulator's own interpreter. So it, and all that it imports, needs only
Python 3.8 and NumPy 1.20, and works with any release of gym, Gymnasium and PettingZoo.
"""
