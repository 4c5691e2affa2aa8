"""What the methods share."""

from recipes.methods.base.method import Method

__all__ = ["Method"]
