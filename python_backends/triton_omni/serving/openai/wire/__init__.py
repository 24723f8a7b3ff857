"""OpenAI's fields and errors, and what they mean in our terms."""
