"""Engines sample from a copy of the policy. The trainer sends them its weights after every step."""
