"""Counting, checking and timing the program that an accelerator gets."""
