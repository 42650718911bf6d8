"""A policy as a file that plays without the trainer."""
