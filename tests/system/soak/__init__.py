"""Too many clients, cancellations, kills, new weights and new adapters for one `serve`."""
