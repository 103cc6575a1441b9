"""What does the work: replicas, their engines, and intake."""
