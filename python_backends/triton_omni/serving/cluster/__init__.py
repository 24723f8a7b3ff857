"""Stages in other servers than the coordinator's: finding them, vetting them and keeping in touch."""
