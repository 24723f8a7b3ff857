"""What the launcher and Triton's models both need to know about one server."""
