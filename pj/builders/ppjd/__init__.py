"""Triplets as the paper built PPJD: a generator writes two flawed versions of each correct response."""
