"""A toy task and a toy model, made on the spot, on which the whole method runs in minutes on a CPU."""
