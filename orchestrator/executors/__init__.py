"""Executors that run tasks on Ray actors, and the selection of an executor."""
