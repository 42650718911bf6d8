"""Trainer configs of ML-Agents, read as they are."""
