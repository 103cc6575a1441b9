"""One reader for each program that saves adapters, and the tensor files that they share."""
