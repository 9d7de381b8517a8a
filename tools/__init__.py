"""Scripts for developing and measuring the product. They are not installed with it."""
