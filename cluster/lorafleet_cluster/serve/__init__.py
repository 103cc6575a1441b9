"""The fleet as a Ray Serve application: checking, building, deploying and autoscaling it.

Every way of deploying makes a `FleetSpec` (spec.py), checks it (preflight.py) and builds the same
application from it (app.py). `lorafleet serve` does so itself. On Kubernetes, Serve calls
builder.py.
"""
