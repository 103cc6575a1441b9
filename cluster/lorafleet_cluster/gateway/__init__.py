"""The front door: authenticate, resolve, tokenize, choose a replica, stream, detokenize."""
