"""Accepts a GPU: everything that convcheck claims for CUDA, run and measured."""
