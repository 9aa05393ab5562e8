"""The layers that families share. Modules have the names that they have in transformers."""
