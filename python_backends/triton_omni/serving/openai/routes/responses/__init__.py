"""`/v1/responses`, which keeps no state here."""
