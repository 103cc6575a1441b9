"""What decides: configuration, the gateway, scheduling and start-up."""
