"""Using a policy outside training."""
