# The pole's speeds are hidden. Needs: pip install popgym
total_steps: 600k
env:
  id: gymnasium:popgym:popgym-PositionOnlyCartPoleEasy-v0
