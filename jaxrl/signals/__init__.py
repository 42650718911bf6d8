"""Extra rewards and losses."""
