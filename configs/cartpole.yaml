{env: "gymnasium:CartPole-v1", total_steps: 300k}
