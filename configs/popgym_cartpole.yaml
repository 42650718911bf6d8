{env: "gymnasium:popgym:popgym-PositionOnlyCartPoleEasy-v0", total_steps: 600k}  # Needs: pip install popgym
