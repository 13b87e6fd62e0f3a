"""The operators, a file for each family. `operator.py` says what one is, and `table.py` gathers them."""
