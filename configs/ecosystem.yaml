# Foxes and hares, each with a policy of its own. The population swings between a few slots and most of the 256.
total_steps: 1M
env:
  id: ecosystem
  num_envs: 8
network:
  hidden: 64
checkpoint:
  best_by: life_return
