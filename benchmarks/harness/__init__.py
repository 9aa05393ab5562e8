"""Timing, memory and the checks that every benchmark shares."""
