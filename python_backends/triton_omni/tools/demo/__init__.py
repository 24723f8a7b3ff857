"""The demo model's world of shapes, and how to score a server that runs it."""
