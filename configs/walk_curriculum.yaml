# A goal so far away that random steps never find it. Add env.params.distance=30 to see that nothing is then learnt.
total_steps: 400k
env:
  id: walk
  kwargs: {size: 61, time_limit: 40}
  params:
    distance:
      - {value: 3, until: {success_rate: 0.8}}
      - {uniform: [3, 12], until: {success_rate: 0.8}}
      - {uniform: [10, 30], until: {success_rate: 0.8}}
      - 30
