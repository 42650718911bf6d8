# A goal too far away to be found by chance. Add env.params.distance=80 to see that nothing is then learnt.
total_steps: 400k
env:
  id: walk
  kwargs: {size: 161, time_limit: 90}
  params:
    distance:
      - {value: 3, until: {success_rate: 0.8}}
      - {uniform: [3, 20], until: {success_rate: 0.8}}
      - {uniform: [15, 80], until: {success_rate: 0.8}}
      - 80
