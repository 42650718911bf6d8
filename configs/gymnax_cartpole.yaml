{env: "gymnax:CartPole-v1", total_steps: 400k}
