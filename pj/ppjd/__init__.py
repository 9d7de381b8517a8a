"""The data builders. data/ppjd.py has a generator spoil correct responses; data/labelled.py needs only labels.

sources.py     rows -> Draft (draft.py); mmpr.py draws the rows of an MMPR folder
checks.py      the rules that a draft must pass; excluded.py finds the images that it may not show
generate.py    the steps that need a model: steps.py words them, and json_replies.py reads the answers
labels.py      class folders or short answers -> Example; swaps.py words their responses
store.py       every row's fate, on disk
splits.py      train.parquet and validation.parquet, kept apart by lookalikes.py
summary.py     what the build did, and which of the rules in shortcuts.py give r_c away
"""
