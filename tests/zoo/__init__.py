"""Miniatures of the models, adapters and optimizers that people train, checked against their own libraries.

`make test-zoo` runs them, and docs/zoo.md describes the method.
"""
