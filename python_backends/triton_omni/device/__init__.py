"""A GPU's driver, streams, copies and graphs. Nothing here knows of BAGEL."""
