"""Requests, results and errors: what a client and a server agree on."""
