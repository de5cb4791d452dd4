"""The measurements behind docs/benchmarks.md. `python -m benchmarks --help` says how to run them.

A benchmark is a function that takes a `harness.Bench` and yields the rows of one table, as dicts.
The first line of its docstring is its question, and the rest is its method.
"""
