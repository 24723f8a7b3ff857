"""Checks of an installation, from its versions to a real request."""
