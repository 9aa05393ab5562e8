"""Draws a token for each row of hidden states."""
