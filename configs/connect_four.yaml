# One policy for both sides, by self-play. Needs: pip install 'pettingzoo[classic]'
total_steps: 400k
env:
  id: pettingzoo:connect_four_v3
  teams: {red: player_0, black: player_1}
network:
  memory: none  # the board says everything
ppo:
  optimizer: muon
  minibatch_size: 512
  epochs: 2
  gae_lambda: 0.8
  entropy_coef: 0.05
self_play: true
