"""Code that the launcher, the OpenAI routes and Triton's models share."""
