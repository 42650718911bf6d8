"""Worlds that are compiled, and adapters for JAX libraries."""
