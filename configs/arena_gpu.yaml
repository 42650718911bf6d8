# arena sized for a GPU: many worlds, and minibatches large enough to fill it.
total_steps: 30M
env:
  id: arena
  num_envs: 4096
ppo:
  rollout_length: 32
  minibatch_size: 32768
