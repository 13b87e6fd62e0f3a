"""The entrance that swaps a model's module classes in place."""
