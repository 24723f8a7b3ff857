"""The Python-backend models. Only this package imports `pb_utils`, which exists only inside Triton.

Rendered repositories import its model classes by name, so those names and their modules must stay.
"""
