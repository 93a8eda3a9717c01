"""Traversal, copying and dependency analysis of PyTensor graphs."""
