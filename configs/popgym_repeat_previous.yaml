{env: "gymnasium:popgym:popgym-RepeatPreviousEasy-v0", total_steps: 500k}  # Needs: pip install popgym
