"""Small image-text embeddings of the moments of videos, by which words find pictures."""
