"""The policy: encoders, memory, action distributions and normalisation."""
