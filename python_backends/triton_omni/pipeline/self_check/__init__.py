"""At every start, the AR engine and the DiT stage's text expert compute the same spans, and must agree."""
