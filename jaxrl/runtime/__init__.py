"""Where a run computes: devices, the back end, the cluster, and arrays spread over them."""
