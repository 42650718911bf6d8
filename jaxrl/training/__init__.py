"""The training run: its state, its loop and its reports."""
