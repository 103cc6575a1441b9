"""Content-addressed files, in a folder or an object store, and their garbage collection."""
