"""Storing state whole, checked and without pickle, and putting it back."""
