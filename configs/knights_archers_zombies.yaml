# Needs: pip install 'pettingzoo[butterfly]'
total_steps: 400k
env:
  # The turn-based form, because the parallel one builds every observation twice.
  id: pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies:env
  kwargs: {obs_method: vector-sequence}  # a list of entities, which the policy attends over
