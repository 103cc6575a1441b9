"""One reader for each program that saves adapters. Each turns its tensors into drafts."""
