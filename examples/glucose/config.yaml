env:
  id: day.py:Day
limits:
  below_70: 1  # percent of the day
total_steps: 60k
ppo:
  rollout_length: 24  # a step is slow to simulate, so update often
