"""The simulator: the product's own scheduling code, run on modelled replicas and a virtual clock."""
