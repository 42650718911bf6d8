env:
  id: trains.py:Trains
total_steps: 300k
