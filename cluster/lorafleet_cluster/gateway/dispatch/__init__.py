"""Gets each answer to a replica, and its replies back."""
