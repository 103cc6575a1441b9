"""Routing, fair queueing and autoscaling. docs/scheduling.md explains the policies.

Start at `scheduler.GatewayScheduler`. Nothing here uses Ray, Redis or a clock, so the simulator
runs this very code.
"""
