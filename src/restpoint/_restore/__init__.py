"""Restores a checkpoint into live objects, and converts the state that other tools saved."""
