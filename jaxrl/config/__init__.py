"""The config: its schema, and reading it from YAML, overrides and Python values."""
