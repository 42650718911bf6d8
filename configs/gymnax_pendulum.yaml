# Every episode lasts 200 ticks, so the worlds stay in step. A shorter rollout would often hold only balancing, and
# learning from it alone undoes the swing up.
total_steps: 1M
env:
  id: gymnax:Pendulum-v1
  num_envs: 20
ppo:
  rollout_length: 200
