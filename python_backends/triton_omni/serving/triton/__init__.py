"""The Python-backend models. Only this package imports Triton's `pb_utils`, and it imports only in Triton.

Rendered repositories import its model classes by name, so those names and their modules must stay.
"""
