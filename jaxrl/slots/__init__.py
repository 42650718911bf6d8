"""The slot contract: what an environment gives, and what that means for each life."""
