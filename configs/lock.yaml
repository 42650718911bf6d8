# Chance opens this lock once in 6^20 attempts. Add env.params.length=20 to see that nothing is learnt without lessons.
total_steps: 200k
env:
  id: lock.py:Lock
  params:
    length:
      - {value: 1, until: {opened: 0.8}}
      - {uniform: [1, 10], until: {opened: 0.8}}
      - 20
