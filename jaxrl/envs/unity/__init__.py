"""Unity scenes, over the ML-Agents protocol."""
