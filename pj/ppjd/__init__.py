"""The data builder: from correct responses to checked triplets. data/ppjd.py holds the loop.

sources.py     rows -> Draft (draft.py); mmpr.py draws the rows of an MMPR folder
checks.py      the rules that a draft must pass; excluded.py finds the images that it may not show
generate.py    the steps that need a model: steps.py words them, and json_replies.py reads the answers
store.py       every row's fate, on disk
splits.py      train.parquet and validation.parquet, kept apart by lookalikes.py
summary.py     what the build did, and which of the rules in shortcuts.py give r_c away
"""
