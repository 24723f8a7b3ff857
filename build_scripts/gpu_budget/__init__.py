"""`make gpu-budget` counts a GPU's work at BAGEL-7B's sizes, without a GPU."""
