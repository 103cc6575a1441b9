"""The product's own scheduling code, run against modelled replicas on a virtual clock."""
