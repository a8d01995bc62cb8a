"""A trained encoder, its file, and how one is trained."""
