"""The autoregressive stage: text spans and decoding. An engine is a `Worker` of `TextJob`s."""
