# JaxMARL's SMAX against its heuristic enemy. Choose another map with env.kwargs.map=3s5z.
total_steps: 2M
env:
  id: jaxmarl:HeuristicEnemySMAX
  kwargs:
    map: 2s3z
    see_enemy_actions: true
    walls_cause_death: true
    attack_mode: closest
ppo:
  entropy_coef: 0.005
checkpoint:
  best_by: win_rate
