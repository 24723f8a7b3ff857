"""The parts of the check. Each yields rows of the report, and runs in a process of its own."""
