total_steps: 1M
env:
  id: gymnax:Pendulum-v1
