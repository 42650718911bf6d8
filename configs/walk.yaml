{env: "walk", total_steps: 150k}  # One agent walks from A to B. It takes a few seconds.
