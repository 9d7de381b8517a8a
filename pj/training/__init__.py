"""What surrounds the loop in train.py: the data, the SFT stage, the memory plan, logs and checkpoints."""
