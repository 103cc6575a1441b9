"""The simulator: the product's own scheduling code, run on modelled replicas and a virtual clock.

Start at `fleet.SimulatedFleet`. docs/simulator.md describes the model and its limits.
"""
