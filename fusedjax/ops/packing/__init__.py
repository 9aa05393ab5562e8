"""Sequences without their padding, and with each shared prefix once."""
