# One policy for both sides, by self-play. Needs: pip install 'pettingzoo[classic]'
total_steps: 400k
env:
  id: pettingzoo:tictactoe_v3
  teams: {x: player_1, o: player_2}
  num_envs: 64
network:
  memory: none  # the board says everything
  layers: 2
ppo:
  rollout_length: 64
  optimizer: muon
  learning_rate: 4e-3
  minibatch_size: 512
  epochs: 4
  gae_lambda: 0.7
  entropy_coef: 0.2  # kept high, so that it goes on meeting positions that good play avoids
  entropy_coef_schedule: constant
  floor_steps: 0
self_play: true
