"""`triton-omni batch`: `rows` reads the file, `lines` makes requests of its rows, `runner` sends them, and
`folder` stores the outputs."""
