# One policy for both sides, by self-play. Needs: pip install 'pettingzoo[classic]'
total_steps: 500k
env:
  id: pettingzoo:connect_four_v3
  teams: {red: player_0, black: player_1}
  num_envs: 64
network:
  memory: none  # the board says everything
ppo:
  rollout_length: 64
  optimizer: muon
  minibatch_size: 512
  epochs: 2
  learning_rate: 4e-3
  gamma: 0.9  # a quick win is worth more
  gae_lambda: 0.8
  entropy_coef: 0.1
  entropy_coef_schedule: constant
  floor_steps: 0
self_play: true
