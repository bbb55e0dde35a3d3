"""Datasets in many files, which ranks and workers share out in lanes."""
