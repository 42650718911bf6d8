# Needs: pip install 'pettingzoo[butterfly]'
total_steps: 400k
env:
  # The turn-based form, because the parallel one builds every observation twice.
  id: pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies:env
  kwargs: {obs_method: vector-sequence}  # a list of entities, which the policy attends over
  num_envs: 32
network:
  hidden: 64
  layers: 2
  memory: none  # an agent sees the whole field, and with an LSTM the seeds end far apart
ppo:
  rollout_length: 128
  minibatch_size: 512
  epochs: 3
  gamma: 0.95
  gae_lambda: 0.9
  optimizer: muon  # with Adam, some seeds fall back to random play
