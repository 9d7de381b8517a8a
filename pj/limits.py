"""How large a user's data may be. Each limit lies well above real use, and docs/data.md lists them."""

ROW_SIZE = 64_000_000  # characters, or bytes in parquet; embedded images count
CASE_CHARACTERS = 5_000_000  # of text, since a tokenizer needs far more memory than the text itself
CASE_IMAGES = 256
CASE_PIXELS = 500_000_000  # of all its images, since they are decoded together
IMAGE_PIXELS = 178_956_970  # Pillow's own default, which any other library in the process may switch off
IMAGE_BYTES = 2**30
