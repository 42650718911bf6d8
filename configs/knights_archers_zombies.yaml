# Needs: pip install 'pettingzoo[butterfly]'
total_steps: 300k
env:
  id: pettingzoo:knights_archers_zombies_v11
  num_envs: 8
  workers: 2
ppo:  # the world is slow, so each decision is learnt from more often
  minibatch_size: 256
  epochs: 4
  learning_rate: 1e-3
  gamma: 0.97
  gae_lambda: 0.9
