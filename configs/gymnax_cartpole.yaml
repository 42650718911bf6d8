total_steps: 400k
env:
  id: gymnax:CartPole-v1
