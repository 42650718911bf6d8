"""The learner: returns, packing, loss and update. It knows no environment."""
