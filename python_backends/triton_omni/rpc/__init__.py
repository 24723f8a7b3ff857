"""Workers in other processes, on this host or on another."""
