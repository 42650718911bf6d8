# Needs: pip install popgym
total_steps: 500k
env:
  id: gymnasium:popgym:popgym-RepeatPreviousEasy-v0
ppo:
  gamma: 0.5  # each answer is paid at once, so later rewards are only noise
