"""The kinds of file that hold tensors. Nothing here knows what a tensor's name means."""
