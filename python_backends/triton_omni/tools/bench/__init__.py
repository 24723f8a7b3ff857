"""`triton-omni bench`. Its figures are ratios of two measurements from the same run."""
