"""The state of a running fleet that gateways and replicas share: placement, load and activity."""
