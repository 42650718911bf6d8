total_steps: 300k
env:
  id: gymnasium:CartPole-v1
