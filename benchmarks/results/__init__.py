"""The measured figures, and what writes them into the docs."""
