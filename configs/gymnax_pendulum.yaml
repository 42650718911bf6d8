total_steps: 600k
env:
  id: gymnax:Pendulum-v1
