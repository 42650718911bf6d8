"""Playing worlds with policies, and the record of what happened."""
