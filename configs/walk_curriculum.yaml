# Only a shortest path reaches the far goal in time. Add env.params.distance=60 to see that it is then never found.
total_steps: 400k
env:
  id: walk
  kwargs: {size: 121, time_limit: 60}
  params:
    distance:
      - {value: 3, until: {success_rate: 0.8}}
      - {uniform: [3, 20], until: {success_rate: 0.8}}
      - {uniform: [15, 60], until: {success_rate: 0.8}}
      - 60
