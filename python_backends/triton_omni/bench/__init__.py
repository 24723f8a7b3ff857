"""Speed measurements through a real server. Every figure is a ratio within one run."""
