"""What happens to a connection and a request's body before a route sees them."""
