"""What the stages need of their devices, and the plan that makes them fit. It imports without torch."""
