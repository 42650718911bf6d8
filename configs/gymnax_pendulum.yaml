{env: "gymnax:Pendulum-v1", total_steps: 1M}
