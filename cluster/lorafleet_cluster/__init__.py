"""The control plane: configuration, the gateway, scheduling, and the commands that run a fleet.

cli.py, commands/   the server's `lorafleet` commands
local/              `lorafleet serve` on one machine, with its own Redis and Ray
serve/              the fleet as a Ray Serve application, for one machine or a cluster
gateway/            the gRPC and HTTP APIs, and a request's path to a replica
scheduling/         routing, fair queueing and autoscaling, as pure logic
simulator/          that logic on modelled replicas
bench/              a load-testing client
"""
