"""What the Python API and the command line do, from a config to a result."""
