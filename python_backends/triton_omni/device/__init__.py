"""Helpers for a GPU's driver, streams, copies and graphs. They do not depend on BAGEL."""
