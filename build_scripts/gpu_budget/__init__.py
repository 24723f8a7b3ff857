"""`make gpu-budget`: what a GPU would be asked to do at BAGEL-7B's sizes, counted without one."""
