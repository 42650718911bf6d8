"""A run under way: its state, the step, the loop with its hooks, and resuming."""
