"""Ordinary Python environments: adapters, the slot table, and worker processes."""
