"""What all processes share: settings, metrics and the messages between them. None of it imports torch."""
