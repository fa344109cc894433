"""Quantizing to suit what the layers read."""
