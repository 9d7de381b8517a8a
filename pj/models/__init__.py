"""Hugging Face models: their prompts, families, layers, stored weights and adapters."""
