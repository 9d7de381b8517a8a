"""The data builder: from correct responses to checked triplets. data/ppjd.py holds the loop."""
