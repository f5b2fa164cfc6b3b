"""Fingerprints that bind an adapter or a head to the base model that it was trained on."""
