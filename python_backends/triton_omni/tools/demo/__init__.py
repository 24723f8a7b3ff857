"""The shapes that the demo model knows, and the scoring of a server that runs it."""
