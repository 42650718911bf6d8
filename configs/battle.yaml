# Red learns against a blue side that plays at random. Needs: pip install magent2
total_steps: 200k
env:
  id: magent2.environments.battle_v4:parallel_env
  # With a penalty for attacking, a policy can give that up before it has ever hit anyone.
  kwargs: {map_size: 20, max_cycles: 100, attack_penalty: 0}
  num_envs: 8
  teams: {red: "red_*", blue: "blue_*"}
groups:
  red: {agents: "red_*"}
  blue: {agents: "blue_*", random: true}
ppo:
  rollout_length: 32
  minibatch_size: 512
  gamma: 0.9
checkpoint:
  best_by: red/episode_return
