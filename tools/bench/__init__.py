"""What bench.py measures. None of it is installed with the package."""
