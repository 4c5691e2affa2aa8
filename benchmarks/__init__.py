"""One script for each figure in the docs. Run them as `python -m benchmarks.NAME`."""
