# One agent walks from A to B. It takes a few seconds.
total_steps: 150k
env:
  id: walk
