"""Each route reads its request and renders its reply."""
