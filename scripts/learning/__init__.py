"""The learning suite: its tasks, their trials, and the score of them all."""
