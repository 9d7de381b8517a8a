"""Build triplets for training: ppjd/ with a generator, labelled/ from labels alone. They share the modules here."""
