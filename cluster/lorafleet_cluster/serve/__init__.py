"""The fleet as a Ray Serve application: checking, building, deploying and autoscaling it."""
