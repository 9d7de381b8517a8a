"""The data builders' parts.

data/ppjd.py has a generator perturb correct responses: sources.py, checks.py, generate.py, splits.py.
data/labelled.py needs only labels: labels.py, swaps.py.
"""
