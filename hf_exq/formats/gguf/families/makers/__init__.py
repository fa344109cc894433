"""The families' tables, in a file for each maker."""
