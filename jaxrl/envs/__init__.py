"""Built-in worlds, adapters, and running any of them against the contract."""
