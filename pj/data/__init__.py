"""Users' files -> cases, with their images. Nothing here needs torch."""
