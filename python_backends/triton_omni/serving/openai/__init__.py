"""OpenAI's routes and the playground: a translation to and from `bagel_stream`."""
