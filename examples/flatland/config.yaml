env:
  id: trains.py:Trains
  duration: steps  # a tick lasts until some train has a choice, so discount by the simulator's steps
  workers: 2
network:
  encoders: {obs.ways: attention}
  pointers: {action: obs.ways}  # the same weights score left, forward and right
  memory: none
  hidden: 64
ppo:
  rollout_length: 96
  minibatch_size: 256
  gae_lambda: 0.8
  entropy_coef: 0.003
total_steps: 200k
