"""The base classes of the methods, and their parts."""

from recipes.methods.base.method import Method

__all__ = ["Method"]
