# Red learns against a blue side that plays at random. Needs: pip install magent2
total_steps: 400k
env:
  id: magent2.environments.battle_v4:parallel_env
  kwargs: {map_size: 20, max_cycles: 100}
  teams: {red: "red_*", blue: "blue_*"}
groups:
  red: {agents: "red_*"}
  blue: {agents: "blue_*", random: true}
checkpoint:
  best_by: red/episode_return
