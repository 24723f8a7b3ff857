"""What the coordinator and the stages ask of each other, and how that work is queued. It imports no torch."""
