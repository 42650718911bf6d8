# Needs: pip install 'pettingzoo[butterfly]'
total_steps: 300k
env:
  id: pettingzoo:knights_archers_zombies_v11
  num_envs: 8
  workers: 2
ppo:
  minibatch_size: 256
