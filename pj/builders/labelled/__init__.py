"""Triplets from labelled images, with no generator: each wrong answer is another image's right one."""
