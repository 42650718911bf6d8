total_steps: 600k
env:
  id: gymnax:CartPole-v1
