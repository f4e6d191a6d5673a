"""Timing, checking and reports, over the ops' specs and the generator."""
