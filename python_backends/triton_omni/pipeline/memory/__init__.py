"""Estimates the stages' memory, and makes the memory plan. All but `allocator` load without torch."""
