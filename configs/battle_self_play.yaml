# 81 against 81, with MAgent2's own rewards. Needs: pip install magent2
total_steps: 2M
env:
  id: magent2.environments.battle_v4:parallel_env
  kwargs: {max_cycles: 200}
  teams: {red: "red_*", blue: "blue_*"}
self_play: true
