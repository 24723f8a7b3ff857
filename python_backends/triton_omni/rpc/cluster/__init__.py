"""Stages in other servers than the coordinator's: discovery, the handshake and routing."""
