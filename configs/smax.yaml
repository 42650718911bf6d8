# JaxMARL's SMAX against its heuristic enemy. Choose another map with env.kwargs.map=3s5z.
total_steps: 2M
env:
  id: jaxmarl:HeuristicEnemySMAX
  kwargs:
    map: 2s3z
    see_enemy_actions: true
    walls_cause_death: true
    attack_mode: closest
network:
  hidden: 64  # it needs about as many steps as 128, and each costs less than half
ppo:
  entropy_coef: 0.005
checkpoint:
  best_by: win_rate
