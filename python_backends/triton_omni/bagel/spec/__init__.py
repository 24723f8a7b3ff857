"""A model's sizes, and what follows from them. It imports no torch."""
