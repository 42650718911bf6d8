# Needs: pip install mpe2
total_steps: 300k
env:
  id: pettingzoo:mpe2:simple_spread_v4
  num_envs: 16
ppo:
  minibatch_size: 512
  gamma: 0.9  # an episode lasts 25 ticks
