"""Benchmarks of manyheads against its peers. `python -m benchmarks --help` lists them."""
