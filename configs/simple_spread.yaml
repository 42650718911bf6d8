{env: "pettingzoo:mpe2:simple_spread_v4", total_steps: 300k}  # Needs: pip install mpe2
