env:
  id: hunt.py:Hunt
network:
  encoders: {obs.prey: attention}
  pointers: {action.target: obs.prey}
  memory: none
  hidden: 64
total_steps: 200k
